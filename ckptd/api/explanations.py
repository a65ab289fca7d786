"""`ckptd plan --explain`: how each directory was understood."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from ckptd.api.runs import Surveyed
from ckptd.config.setup import Setup
from ckptd.discovery import Scanner
from ckptd.model.explanation import Explanation, ScoreOrigin
from ckptd.policy.shown_metric import likely_metric
from ckptd.survey.survey import Survey


def explanations(setup: Setup, surveyed: Surveyed) -> Iterator[Explanation]:
    """Of each run. Below a root with no checkpoints, also of the root and of all that was looked at."""
    for root in setup.roots():
        runs = [each.survey for each in surveyed.runs if root.owns(each.survey.run.path)]
        yield from (_of_run(survey, root.path) for survey in runs)
        if not any(survey.run.checkpoints for survey in runs):
            others = {root.below, *filter(root.owns, surveyed.passed_over)} - {each.run.path for each in runs}
            for path in sorted(others):
                yield Scanner(path, root.path).explain(root.policy_at(path), {}, {}, path)


def _of_run(survey: Survey, root: Path) -> Explanation:
    run, policy = survey.run, survey.policy
    shown = likely_metric(name for each in run.checkpoints for name in each.metrics)
    if shown and not policy.wanted_metrics:
        policy = policy.also_wanting(shown)
    found = Scanner(run.path, root).explain(policy, run.sightings, run.histories, run.home)
    evaluated = (
        ScoreOrigin(checkpoint=each.name, metric=name, score=score, origin="the evaluate command")
        for each in survey.plan.run.checkpoints
        for name, score in each.only_evaluated.items()
    )
    return replace(found, scores=(*found.scores, *evaluated))
