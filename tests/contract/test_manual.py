"""The manual's examples run, its links lead somewhere, and the tests that it names exist."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from ckptd.config.daemon import Config
from ckptd.config.setup import load_config
from ckptd.config.validate import key_paths
from tests.support import SETTLED, ckptd, save, weight_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LOSSES = [0.92, 0.71, 0.58, 0.41, 0.47, 0.44, 0.52, 0.61]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [each for each in PAGES if blocks(each, language)], ids=lambda page: page.name
    )


@pytest.fixture
def exp(tmp_path, monkeypatch):
    """The directory that the examples assume."""
    for epoch in range(1, 9):
        save(tmp_path / f"exp/baseline/epoch_{epoch}.pt", epoch, at=SETTLED + epoch)
    rows = "".join(f"{epoch},{loss}\n" for epoch, loss in enumerate(LOSSES, 1))
    (tmp_path / "exp/baseline/log.csv").write_text(f"epoch,val_loss\n{rows}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")


@pages_with("toml")
def test_each_config_is_valid(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "config.toml").write_text(text)
        assert load_config(tmp_path / "config.toml").model_fields_set


@pages_with("console")
def test_each_command_succeeds_and_prints_what_is_shown(page, exp):
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            program, *arguments = shlex.split(command, comments=True)
            assert program == "ckptd"
            printed = ckptd(*arguments).stdout
            if shown.strip():
                # Sizes depend on the version of torch.
                assert (
                    re.sub(r"[\d.]+ [kK]B", "", printed).split() == re.sub(r"[\d.]+ [kK]B", "", shown).split()
                )


@pages_with("python")
def test_each_program_makes_what_its_page_says(page, exp, capsys):
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    runpy.run_path("example.py")
    # Each epoch's weights equal its number. The last three are 6, 7 and 8, and the best are 4, 6 and 5.
    averages = {file.name: weight_of(file) for file in Path().glob("*.pt")}
    assert averages == {"averaging.md": {"last3.pt": 7}, "commands.md": {"avg.pt": 5}}[page.name]
    if page.name == "commands.md":
        assert re.search(r"epoch_4\.pt \S+epoch_8\.pt$", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_each_guarantee_names_a_test_that_exists():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs/guarantees.md").read_text())
    assert named
    assert [
        name for file, name in named if not re.search(rf"\b{name}\b", (ROOT / "tests" / file).read_text())
    ] == []


def test_the_reference_has_every_key():
    text = (ROOT / "docs/config.md").read_text() + (ROOT / "docs/scores.md").read_text()
    assert [
        path for path in key_paths(Config) if f"| `{path[-1]}` |" not in text and f"{path[-1]}]" not in text
    ] == []
