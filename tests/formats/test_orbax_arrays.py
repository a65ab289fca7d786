"""Orbax's own saves, beside what Orbax restores from them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptd
from ckptd.averaging import check
from ckptd.model.errors import CkptdError
from tests import support
from tests.inprocess import reconcile

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:no config.json")]

RUNS = ["tree", "items", "zarr3", "plain"]


def orbax(*arguments):
    script = Path(__file__).with_name("saving_orbax.py")
    subprocess.run([sys.executable, script, *arguments], check=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    orbax("save", root := tmp_path_factory.mktemp("orbax"))
    for path in root.glob("*/*00"):
        support.backdate(path, support.SETTLED + int(path.name) / 1000)
    return root


def restored(saved, name, step):
    return load_file(saved / f"{name}.{step}.safetensors")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_exports_and_averages_are_of_what_orbax_restores(saved, tmp_path, monkeypatch):
    # The kernel is then decoded in several windows.
    monkeypatch.setattr("ckptd.formats.orbax.store._WINDOW_BYTES", 5000)
    for name in RUNS:
        first, second = (restored(saved, name, step) for step in (1000, 2000))
        assert_same(load_file(ckptd.export(saved / name / "2000", tmp_path / "out.safetensors")), second)
        reconcile(run := shutil.copytree(saved / name, tmp_path / name), "")
        result = load_file(Path(ckptd.plan(run).runs[0].averages[0].output, "model.safetensors"))
        assert_same(
            result, {key: ((first[key].double() + t.double()) / 2).to(t.dtype) for key, t in second.items()}
        )
        assert check(run / "2000", full=True) == check(saved / name / "1000", full=True)
    assert check(saved / "diverged/1000").non_finite == {"params.dense.kernel": "nan"}


def test_orbax_restores_the_weights_of_a_slimmed_save(saved, tmp_path):
    for name in RUNS:
        run = shutil.copytree(saved / name, tmp_path / name)
        reconcile(run, "average = []\nkeep = { optimizer_last = 1 }")
        slim, whole = ckptd.plan(run).runs[0].checkpoints
        assert (slim.slimmed, whole.slimmed) == (True, False) and slim.size < 0.6 * whole.size
    orbax("restore", tmp_path)
    for name in RUNS:
        assert_same(restored(tmp_path, name, 1000), restored(saved, name, 1000))


@pytest.mark.parametrize(
    ("name", "pattern"), [("items", "params/**/d/*"), ("plain", "**/params.dense.kernel/0.0")]
)
@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, file.stat().st_size // 2), os.unlink])
def test_a_data_file_that_is_cut_short_or_lost_is_noticed(saved, tmp_path, name, pattern, damage):
    run = shutil.copytree(saved / name, tmp_path / "run")
    damage(max((run / "2000").glob(pattern), key=lambda file: file.stat().st_size))
    support.backdate(run / "2000", support.SETTLED + 2)
    assert "cut short or damaged" in check(run / "2000").damage
    assert ckptd.latest(run).name == "1000"
    with pytest.raises(CkptdError, match="cut short or damaged"):
        ckptd.export(run / "2000", tmp_path / "out")
    assert not (tmp_path / "out").exists()
