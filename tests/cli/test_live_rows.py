from pathlib import Path

from ckptd.api.runs import one_run
from ckptd.cli.live.past import Past
from ckptd.cli.live.rows import Row, run_lines
from ckptd.cli.views.words import run_name
from tests.support import make_run


def test_a_running_average_shows_its_progress_in_both_layouts():
    survey = one_run(make_run("run", [1, 2, 3]))
    progress = {str(survey.plan.averages[0].output): 0.5}

    def last_line(**layout):
        return list(run_lines([Row("run", survey, Past())], progress, 80, **layout))[-1].plain

    assert last_line(roomy=True, ascii_only=False) == "  last5.pt  ━━━━━━━━──────── 50%  steps 1, 2, 3"
    assert last_line(roomy=False, ascii_only=True).endswith("##-- 50%")


def test_a_lightning_run_goes_by_what_tells_it_apart():
    assert run_name(Path("/exp/a/lightning_logs/version_0/checkpoints"), [Path("/exp")]) == "a/version_0"
    assert run_name(Path("/exp/checkpoints"), [Path("/exp")]) == "checkpoints"
    assert run_name(Path("/exp"), [Path("/exp")]) == "exp"
