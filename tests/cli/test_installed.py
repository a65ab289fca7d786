"""Each command in a process of its own, where no other has imported or set anything for it."""

import pytest

from ckptd.cli import ckptd as root
from tests.evaluation.scoring import Script
from tests.support import ckptd, make_run

pytestmark = pytest.mark.slow


def test_each_command_works_when_it_is_installed(tmp_path):
    make_run("run", [1, 2, 3], [0.3, 0.1, 0.2])
    (tmp_path / "main.toml").write_text(
        f'[[watch]]\npath = "run"\nkeep.max_save = 2\nmirror = {{ to = "{tmp_path}/mirror", keep.last = 1 }}'
    )
    (tmp_path / "new").mkdir()
    # Each line, and something that it prints.
    lines = [
        ("init new", "ckptd.toml"),
        ("check main.toml", "Keep the 2 newest"),
        ("plan -c main.toml", "ckpt_1.pt"),
        ("pin run/ckpt_2.pt", "ckpt_2.pt"),
        ("unpin run/ckpt_2.pt", "ckpt_2.pt"),
        ("watch --once -c main.toml", "ckpt_1.pt"),
        ("status run", "ckpt_3.pt"),
        ("history run", "ckpt_1.pt"),
        ("trash list run", "ckpt_1.pt"),
        ("trash restore run/ckpt_1.pt", "restored and pinned"),
        ("verify run", "none damaged"),
        ("best run --by val_loss", "ckpt_2.pt"),
        ("latest run", "ckpt_3.pt"),
        ("top run --by val_loss", "0.1"),
        ("average run --last 2 -o a.pt", "a.pt"),
        ("export a.pt -o a.safetensors", "a.safetensors"),
        ("fetch mirror/run fetched", "ckpt_3.pt"),
        ("service show -c main.toml", "ExecStart="),
        ("completion bash", "_CKPTD_COMPLETE"),
        ("compat espnet --backend pytorch --snapshots run/ckpt_2.pt run/ckpt_3.pt --num 2 --out b.pt", ""),
        (f"eval run -- {' '.join(Script(tmp_path).command())}", "val_loss"),
        ("du run", "weights"),
        ("prune run --keep-last 1 --yes", "Removed 1"),
        ("run run -- echo {resume}", "ckpt_3.pt"),
    ]
    assert {line.split()[0] for line, _ in lines} == set(root.list_commands(None))
    for line, words in lines:
        done = ckptd(*line.split())
        assert words in done.stdout + done.stderr, line
    assert (tmp_path / "b.pt").exists()
