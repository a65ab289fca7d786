"""A run as a release left it opens whole. Each archive is written once, and never again.

`format-1.tar.gz` was watched under CONFIG: checkpoints 1 to 5 hold their step as every weight, with the
losses 0.9, 0.1, 0.8, 0.2 and 0.7. The 3rd was pinned, and the log deleted afterwards.
"""

import subprocess
from pathlib import Path

import pytest

import ckptd
from ckptd.api import trashes
from ckptd.model.jobs import Combine
from ckptd.store import journal
from ckptd.store.directory import Directory
from tests.inprocess import reconcile
from tests.support import save, steps_in, weight_of

CONFIG = """
keep = { max_save = 2, best_by = "val_loss", trash_for = "5000 weeks" }
average = [{ best = 2 }, { running = "mean" }]
"""


@pytest.fixture
def run(tmp_path):
    # Python's tarfile rounds the times by which files are known.
    archive = Path(__file__).with_name("format-1.tar.gz")
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", tmp_path], check=True)
    return tmp_path / "run"


def test_a_run_in_format_1_opens_whole(run):
    [report] = ckptd.plan(run).runs
    assert (report.policy_recorded, report.warnings) == (True, [])
    assert {each.step: each.reasons[0] for each in report.checkpoints} == {
        2: "best val_loss #1",
        3: "pinned",
        4: "best val_loss #2",
        5: "newest",
    }
    assert [each.state for each in report.averages] == ["current", "current"]
    assert not any(isinstance(job, Combine) for job in reconcile(run, CONFIG).jobs)
    with Directory.open(run) as directory:
        assert [(line.event, line.name) for line in journal.entries(directory)] == [
            ("pin", "ckpt_3.pt"),
            ("remove", "ckpt_1.pt"),
        ]

    assert [problem for _, problem in trashes.restore(run)] == [""]
    save(run / "ckpt_9.pt", 9)
    reconcile(run, CONFIG)
    assert (steps_in(run), weight_of(run / "averaged/running.mean.pt")) == ([1, 2, 3, 4, 9], 4)
    assert ckptd.plan(run).runs[0].checkpoints[0].metrics == {"val_loss": 0.9}
