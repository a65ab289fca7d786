"""The manual's configs are valid, its links lead somewhere, and it leaves out no public name."""

import re

import pytest

from ckptd.config.setup import load_config
from tests.manual.pages import BLOCK, PAGES, ROOT, blocks, name_of
from tests.service.configs import watch_table, write_config
from tests.support import make_run, once

CONTRIBUTORS = (ROOT / "docs/architecture.md").read_text()
REFERENCE = "\n".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
SURFACE = (ROOT / "tests/contract/surface.txt").read_text().splitlines()


def promises():
    """The rows of the contributors' table: each promise's words, and the tests that it names."""
    rows = re.findall(r"(?m)^\| (.*) \| (.*) \|$", CONTRIBUTORS.partition("## Promises and their tests")[2])
    return {words: re.findall(r"`([\w/]+\.py)::(\w+)`", tests) for words, tests in rows[1:]}


def one_line(text):
    return " ".join(text.split())


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "toml")], ids=name_of)
def test_each_config_is_valid(page, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    for text in blocks(page, "toml"):
        assert load_config(write_config(tmp_path, text)).model_fields_set


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", target.read_text()))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert [name_of(page) for page in others if f"({name_of(page)})" not in readme.read_text()] == []


def test_each_promise_names_tests_that_exist():
    for words, tests in promises().items():
        assert tests, words
        for file, name in tests:
            assert re.search(rf"(?m)^(def |class )?{name}\b", (ROOT / "tests" / file).read_text()), name


def test_the_table_of_promises_quotes_the_manual():
    manual = one_line("".join(page.read_text() for page in PAGES).replace(CONTRIBUTORS, ""))
    assert [words for words in promises() if words not in manual] == []


@pytest.mark.parametrize(
    ("page", "end"), [("README.md", "## Limits"), ("docs/tasks/promises.md", "not promised:")]
)
def test_each_promise_that_a_page_lists_is_in_the_table(page, end):
    listed = re.findall(r"(?m)^- .*(?:\n  .*)*", (ROOT / page).read_text().partition(end)[0])
    assert listed
    assert [each for each in listed if not any(words in one_line(each) for words in promises())] == []


def test_the_reference_has_every_command_flag_function_field_and_key():
    # The parameters of functions are the commands' flags, and their records' classes need no name.
    names = {re.split(r"[ .]", each)[-1] for each in SURFACE if "(" not in each and "Report" not in each[-6:]}
    shown = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.*?)`", BLOCK.sub("", REFERENCE)))))
    assert names - shown == set()


def test_the_reference_lists_the_metrics_that_are_written(tmp_path):
    make_run(tmp_path / "exp", [1])
    table = watch_table() + f'\nmirror.to = "{tmp_path}/mirror"\n'
    (tmp_path / "mirror").mkdir()
    once("-c", write_config(tmp_path, table, '[prometheus]\ntextfile = "out.prom"'))
    written = re.findall(r"(?m)^# TYPE (\w+)", (tmp_path / "out.prom").read_text())
    assert set(re.findall(r"`(ckptd_\w+)`", REFERENCE)) == set(written)
