"""The same inputs give the same bits, from the kernel and from its twin with no vector instructions."""

import os
import subprocess
import sys

import pytest
import torch

from tests.averaging.saving import network, save_all, training

SCRIPT = """
import sys
from pathlib import Path
from ckptd.averaging import average, export, fold

inputs, out = sorted(Path(sys.argv[1]).glob("model_*")), Path(sys.argv[2])
out.mkdir()
average(inputs, out / "plain")
average(inputs, out / "weighted", weights=[0.3, 1, 2.2, 7, 0.9])
fold(None, inputs, [1, 0.1, 0.1, 0.1, 0.1], out / "accumulator")
export(out / "accumulator", inputs[-1], out / "running")
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="it has one set of kernels")
@pytest.mark.slow
def test_averages_are_the_same_with_and_without_vector_instructions(tmp_path):
    states = training(0, 5, lambda: network(torch.nn.utils.spectral_norm), steps=3)
    for state in states:
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            values = torch.randn(300_001, dtype=torch.float64)
            values[:999] *= torch.finfo(dtype).tiny
            state[f"{dtype}.weight"] = values.to(dtype)
        state["zeros.weight"] = torch.randn(999, dtype=torch.float64) * 0
    save_all(tmp_path, states)
    plain = {"ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX2 FMA3"}
    plain["CKPTD_NO_KERNEL"] = "1"
    for name, settings in (("fast", {}), ("plain", plain)):
        subprocess.run(
            [sys.executable, "-c", SCRIPT, tmp_path, tmp_path / name], env=os.environ | settings, check=True
        )
    for name in ("plain", "weighted", "accumulator", "running"):
        is_same = (tmp_path / "fast" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()
        assert is_same, name
