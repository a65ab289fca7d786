"""Keeps the CSV and the TensorBoard events of a run's evaluations up to date."""

from ckptd.daemon.run.log import RunLog
from ckptd.model.errors import CkptdError, explained
from ckptd.model.run import digest
from ckptd.policy.averages.planning import output_directory
from ckptd.policy.evaluations import curves
from ckptd.store.averages import score_files
from ckptd.store.files.run_directory import RunDirectory
from ckptd.survey.survey import Survey


class ScoreWriter:
    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._written = ""

    def write(self, directory: RunDirectory, survey: Survey) -> None:
        """A failure here holds up nothing else, and the next pass tries again."""
        run, context, policy = survey.plan.run, survey.context, survey.policy
        if not (points := curves.points_of(run, context, policy)):
            return
        place = output_directory(run.home, context.relative, policy.output_dir)
        by_name = curves.by_name(run, points)
        if (contents := digest(str(place), by_name, sorted(run.board_tags))) != self._written:
            try:
                score_files.write(directory, place, by_name, run.board_tags)
                self._written = contents
            except (OSError, CkptdError) as error:
                self._log.say_once("scores", "warning", "scores not written", reason=explained(error))
