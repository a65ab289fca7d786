"""Exports of what other libraries save, and onto a bucket's mount."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import ckptd
from tests import support
from tests.formats.test_sharded_trainers import APART

pytestmark = pytest.mark.slow


def test_quantizers_sentence_transformers_marian_and_flax_load_their_exports(tmp_path):
    paths = os.pathsep.join(map(str, [APART, Path(__file__).parents[2]]))
    environment = {
        "PYTHONPATH": paths,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "USE_HUB_KERNELS": "0",
    }
    command = [sys.executable, Path(__file__).with_name("with_libraries.py"), tmp_path]
    subprocess.run(command, env=os.environ | environment, check=True)


@pytest.mark.filterwarnings("ignore:no config.json")
def test_averages_and_exports_can_be_written_to_a_buckets_mount(tmp_path, rclone_mount):
    run, mount = support.make_run(tmp_path / "run", [1, 2, 3]), rclone_mount()
    for last in (3, 2):
        ckptd.average(run, mount / "mean.pt", last=last)
        ckptd.export(run / f"ckpt_{last}.pt", mount / "model")
    assert support.weight_of(tmp_path / "bucket/mean.pt") == 2.5
    assert load_file(tmp_path / "bucket/model/model.safetensors")["fc.bias"].tolist() == [2] * 4
    assert sorted(os.listdir(tmp_path / "bucket")) == ["mean.pt", "mean.pt.json", "model", "model.json"]
