import json
import re
from pathlib import Path

import torch

import ckptd as api
from tests.support import ckptd, make_run, save


def explained(*arguments):
    return json.loads(ckptd("plan", "--explain", "--json", *arguments).stdout)["explanations"]


def test_each_entry_is_told_why_it_is_or_is_not_a_checkpoint():
    run = make_run("run", [1, 2, 3], [0.9, 0.2, 0.3])
    for name in ("best.pt", "avg_3.pt", "ckpt_4.pt.tmp", "ckpt_0.pt", "model.pt"):
        save(run / name, 1.0)
    for number in (1, 2):
        torch.save(torch.ones(3), run / f"features_{number}.pt")
    (run / "loss.png").touch()
    (run / "newest").symlink_to("ckpt_3.pt")
    (run / "seed_1").mkdir()
    (run / "ckptd.toml").write_text('exclude = ["ckpt_0.pt"]\n')
    entries = {each["path"]: each for each in explained("run")[0]["entries"]}
    assert entries.keys() == {path.name for path in run.iterdir()}
    assert {name for name, each in entries.items() if each["is_checkpoint"]} == {
        f"ckpt_{n}.pt" for n in "123"
    }
    expected = {
        "ckpt_2.pt": "holds weights; a word in ckpt_{step}.pt",
        "best.pt": "copy of the best",
        "avg_3.pt": "an average",
        "ckpt_4.pt.tmp": "temporary",
        "ckpt_0.pt": "exclude",
        "model.pt": "holds weights, but no number",
        "features_1.pt": "none named as a model's weights",
        "loss.png": "its type",
        "newest": "symlink",
        "seed_1": "searched for runs",
        "log.csv": "a log",
    }
    assert {
        name: entries[name]["why"] for name in expected if expected[name] not in entries[name]["why"]
    } == {}


def test_each_score_is_traced_to_its_file_line_and_counter():
    run = make_run("run", [10, 20])
    (run / "log.csv").write_text("Results\n\niter,val_loss,lr\n5,0.9,1\n10,0.5,1\n\n15,0.4,1\n20,0.3,1\n")
    for flags in ([], ["--best-by", "val_loss"]):
        output = ckptd("plan", "--explain", "run", *flags).stdout
        assert re.search(r"val_loss +ckpt_10\.pt +0\.5 +log\.csv, line 5, iter 10", output)
        assert re.search(r"val_loss +ckpt_20\.pt +0\.3 +log\.csv, line 8, iter 20", output)
        assert re.search(r"log\.csv +yes +.*val_loss", output)
    assert [each.score for each in api.plan(run, explain=True).explanations[0].scores] == [0.5, 0.3]
    assert api.plan(run).explanations == []


def test_a_root_with_no_checkpoints_is_explained_too_and_long_lists_fold():
    Path("data/features").mkdir(parents=True)
    for number in range(1, 41):
        torch.save(torch.ones(3), f"data/features/clip_{number}.pt")
    Path("data/[red]notes.txt").touch()
    output = ckptd("plan", "--explain", "data").stdout
    assert re.findall(r"^clip_(\d+)\.pt +no", output, re.MULTILINE) == ["1", "40"]
    assert "38 more like these" in output
    assert re.search(r"^\[red\]notes\.txt +no", output, re.MULTILINE)
    assert len(re.findall(r"^clip_", ckptd("plan", "--explain", "--all", "data").stdout, re.MULTILINE)) == 40


def test_rows_that_share_a_step_show_their_file_names():
    for name in ("epoch=0-step=5.ckpt", "epoch=1-step=10.ckpt", "epoch=1-step=10-v1.ckpt"):
        save(Path("run") / name, 1.0)
    rows = [line for line in ckptd("plan", "run").stdout.splitlines() if re.match(r" *\d+  ", line)]
    names = [re.findall(r"epoch=\S+\.ckpt", row) for row in rows]
    assert sorted(names) == [[], ["epoch=1-step=10-v1.ckpt"], ["epoch=1-step=10.ckpt"]]
