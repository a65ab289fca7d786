"""The compiled kernel: it equals its twin bit for bit, and ckptd works with it and without it."""

import math
import os
import shutil
import struct
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptd.averaging import building, kernel, twin
from ckptd.formats.common.dtypes import ITEM_SIZE
from tests.averaging.saving import SAVERS, save_all, trained
from tests.support import examples

# With a compiler at hand, a kernel that is not built is a failure.
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
TYPES = st.sampled_from(list(kernel.TYPES))


def as_bytes(numbers):
    return memoryview(bytearray(numbers.view(torch.uint8).numpy().tobytes()))


def numbers_of(kind, dtype, count, random):
    dtype = getattr(torch, dtype)
    limits = torch.finfo(dtype)
    if kind == "any bits":
        return torch.randint(256, (count * dtype.itemsize,), generator=random, dtype=torch.uint8).view(dtype)
    if kind == "edges":
        edges = [0.0, limits.max, limits.tiny, limits.tiny * limits.eps, 1.0, 1 + limits.eps, math.inf]
        signed = torch.tensor([*edges, *(-edge for edge in edges)], dtype=torch.float64)
        return signed[torch.randint(len(signed), (count,), generator=random)].to(dtype)
    scale = {"ordinary": 1.0, "tiny": limits.tiny, "huge": limits.max}[kind]
    return ((torch.rand(count, generator=random, dtype=torch.float64) * 1.5 - 0.5) * scale).to(dtype)


def worst_in(numbers):
    found = {"nan": numbers.isnan(), "inf": numbers.isposinf(), "-inf": numbers.isneginf()}
    return next((name for name, where in found.items() if where.any()), None)


def assert_equal_to_twin(formula, rows, count):
    assert kernel.available(), "build the kernel: python ckptd/averaging/building.py"
    dtype = getattr(torch, formula.types[0])
    wanted = torch.empty(count, dtype=dtype)
    twin.Mean(formula, rows).round_into(wanted.view(torch.uint8).numpy().data)
    for each in kernel.available():
        # What lies after the output must stay as it is.
        buffer = bytearray(b"\xaa" * (wanted.nbytes + 8))
        worst = each.mean(formula, rows, memoryview(buffer)[:-8])
        found = torch.frombuffer(buffer, dtype=dtype, count=count)
        assert buffer[-8:] == b"\xaa" * 8 and worst == worst_in(wanted), each.instructions
        # The engine gives a chunk with a NaN to the twin, so only where the NaNs are must agree.
        assert torch.equal(found.isnan(), wanted.isnan()), each.instructions
        assert as_bytes(found[~found.isnan()]) == as_bytes(wanted[~wanted.isnan()]), each.instructions


@st.composite
def formulas(draw):
    inputs = draw(st.integers(1, 19))
    uneven = st.lists(st.floats(1e-3, 1e3) | st.just(1e-60), min_size=inputs, max_size=inputs)
    first = draw(TYPES)
    parts = draw(st.just([first] * inputs) | st.lists(TYPES, min_size=inputs, max_size=inputs))
    weights = draw(st.just([1.0] * inputs) | uneven)
    return kernel.formula_of((draw(st.just(first) | TYPES), *parts), tuple(weights))


@settings(max_examples=examples(400), derandomize=True, deadline=None, database=None)
@given(
    formula=formulas(),
    kind=st.sampled_from(["ordinary", "any bits", "edges", "tiny", "huge"]),
    count=st.sampled_from([1, 7, 511, 512, 513, 2048, 3001]),
    seed=st.integers(0, 1 << 32),
)
@pytest.mark.thorough
def test_the_kernel_gives_the_bits_of_its_twin_with_every_set_of_instructions(formula, kind, count, seed):
    random = torch.Generator().manual_seed(seed)
    rows = [as_bytes(numbers_of(kind, dtype, count, random)) for dtype in formula.types[1:]]
    assert_equal_to_twin(formula, rows, count)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("weights", [(1.0, 1.0), (1.0, 3.0)], ids=["ties", "quarters"])
def test_the_mean_of_any_two_neighbouring_16_bit_numbers_is_rounded_as_the_twin_rounds(dtype, weights):
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    rows = [as_bytes(patterns), as_bytes(patterns.roll(1))]
    assert_equal_to_twin(kernel.formula_of((dtype,) * 3, weights), rows, len(patterns))


@settings(max_examples=examples(150), derandomize=True, deadline=None, database=None)
@given(
    dtype=TYPES,
    count=st.integers(1, 1500),
    planted=st.lists(st.tuples(st.integers(), st.sampled_from([0.0, -0.0, math.inf, -math.inf, math.nan]))),
    skew=st.integers(0, 7),
)
def test_a_scan_finds_the_worst_value_and_counts_the_zeros(dtype, count, planted, skew):
    numbers = numbers_of("huge", dtype, count, torch.Generator().manual_seed(count))
    for place, value in planted[:3]:
        numbers[place % count] = value
    data = memoryview(bytearray(skew + count * ITEM_SIZE[dtype]))[skew:]
    data[:] = as_bytes(numbers)
    found = {each.scan(dtype, data) for each in kernel.available()}
    assert found == {(worst_in(numbers), int((numbers == 0).sum()))}


@pytest.mark.thorough
def test_ordinary_checkpoints_are_checked_and_averaged_without_torch(tmp_path):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        states = [trained(seed)[0].to(dtype).state_dict() for seed in range(3)]
        for state in states:
            state |= {"mask": torch.tensor([[0, 1]], dtype=dtype), "step": torch.tensor(3.0)}
        for name in ("zip", "safetensors"):
            (tmp_path / f"{name} {dtype}").mkdir()
            save_all(tmp_path / f"{name} {dtype}", states, SAVERS[name])
    code = """
import pathlib, sys
from ckptd.averaging import average, check, export, fold
runs = [sorted(run.iterdir()) for run in pathlib.Path(sys.argv[1]).iterdir()]
print({check(inputs[0], full=True).tensors for inputs in runs}, "numpy" in sys.modules)
for inputs in runs:
    average(inputs, inputs[0].with_name("mean"), weights=[1, 2, 3])
    fold(None, inputs, [1, 0.5, 0.5], inputs[0].with_name("accumulator"))
    export(inputs[0].with_name("accumulator"), inputs[-1], inputs[0].with_name("running"))
print("torch" in sys.modules)
"""
    environment = os.environ | {"CKPTD_NO_KERNEL": ""}
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True, env=environment)
    assert printed == "{10} False\nFalse\n"


@pytest.mark.thorough
def test_a_library_that_was_built_from_other_source_is_not_used(tmp_path):
    shutil.copytree(Path(building.__file__).parents[1], tmp_path / "ckptd", symlinks=True)

    def version(**settings):
        environment = os.environ | {"CKPTD_NO_KERNEL": ""} | settings
        command = [sys.executable, "-c", "import ckptd.cli; ckptd.cli.main()", "--version"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert f"(C kernel, {kernel.available()[0].instructions} instructions)" in version()
    assert "(torch, as the C kernel is turned off)" in version(CKPTD_NO_KERNEL="1")
    with (tmp_path / "ckptd/averaging/kernel.c").open("a") as source:
        source.write("/* changed */\n")
    assert "(torch, as the C kernel is not built)" in version()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_build_that_fails_says_so_and_leaves_nothing(tmp_path, monkeypatch, capsys, compiler):
    monkeypatch.setenv("CC", compiler)
    assert building.build(tmp_path) is None
    assert "torch will do its work" in capsys.readouterr().err and not os.listdir(tmp_path)


DRIVER = """
#include "%s"
#include <stdio.h>
int main(void) {
    static double rows[3][1000], out[1000], factors[3], divisor;
    int types[4];
    while (fread(types, 4, 4, stdin) && fread(factors, 8, 3, stdin) && fread(&divisor, 8, 1, stdin)) {
        for (int row = 0; row < 3; row++) fread(rows[row], SIZE[types[row + 1]], 1000, stdin);
        const char *inputs[] = {(char *)rows[0], (char *)rows[1], (char *)rows[2]};
        mean_plain(&(Formula){3, types, factors, divisor}, inputs, (char *)out, 1000);
        fwrite(out, SIZE[types[0]], 1000, stdout);
    }
}
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))),
    reason="it needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
def test_the_kernel_gives_the_bits_of_its_twin_on_aarch64(tmp_path):
    (tmp_path / "driver.c").write_text(DRIVER % building.SOURCE)
    *flags, _ = building.command("aarch64-linux-gnu-gcc", tmp_path / "driver")
    flags[flags.index("-shared")] = "-static"
    subprocess.run([*flags, tmp_path / "driver.c"], check=True)
    random, given, wanted = torch.Generator().manual_seed(0), b"", b""
    cases = product(
        kernel.TYPES, kernel.TYPES, [(1.0, 1.0, 1.0), (0.3, 1.0, 7.0)], ["ordinary", "tiny", "huge"]
    )
    for target, dtype, weights, kind in cases:
        formula = kernel.formula_of((target, dtype, dtype, dtype), weights)
        rows = [as_bytes(numbers_of(kind, dtype, 1000, random)) for _ in weights]
        given += struct.pack(
            "<4i4d", *map(kernel.TYPES.get, formula.types), *formula.factors, formula.divisor
        )
        given += b"".join(rows)
        twin.Mean(formula, rows).round_into(out := memoryview(bytearray(1000 * ITEM_SIZE[target])))
        wanted += out
    is_same = subprocess.check_output(["qemu-aarch64", tmp_path / "driver"], input=given) == wanted
    assert is_same
