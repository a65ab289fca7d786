"""`ckptd plan --explain`: how each directory was understood."""

from collections.abc import Iterator

from msgspec.structs import replace

from ckptd.api.runs import Surveyed
from ckptd.config.setup import Setup
from ckptd.discovery import Scanner
from ckptd.model.explanation import Explanation, ScoreOrigin
from ckptd.policy.ranking import likely_metric
from ckptd.survey.survey import Survey


def explanations(setup: Setup, surveyed: Surveyed) -> Iterator[Explanation]:
    """Of each run. Below a root with no checkpoints, also of the root and of all that was looked at."""
    for root in setup.roots():
        found = [each for each in surveyed.runs if root.owns(each.survey.run.path)]
        yield from (_of_run(each.survey, each.scanner) for each in found if each.scanner)
        runs = [each.survey for each in found]
        if not any(survey.run.checkpoints for survey in runs):
            others = {root.below, *filter(root.owns, surveyed.passed_over)} - {each.run.path for each in runs}
            for path in sorted(others):
                scanner = Scanner(path, root.path, explains=True)
                scanner.scan(root.policy_at(path), {})
                yield scanner.explanation


def _of_run(survey: Survey, scanner: Scanner) -> Explanation:
    run, policy = survey.run, survey.policy
    shown = likely_metric(name for each in run.checkpoints for name in each.metrics)
    if shown and not policy.wanted_metrics:
        # Only a metric that something is ranked by has its origins noted.
        scanner.scan(policy.also_wanting(shown), run.sightings, run.histories, home=run.home)
    found = scanner.explanation
    evaluated = (
        ScoreOrigin(checkpoint=each.name, metric=name, score=score, origin="the evaluate command")
        for each in survey.plan.run.checkpoints
        for name, score in each.only_evaluated.items()
    )
    return replace(found, scores=(*found.scores, *evaluated))
