import re

import pytest

from tests.service.configs import REPOSITORY, watch_table, write_config
from tests.support import ckptd, make_run, once


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


@pytest.mark.parametrize(("name", "root"), [("service.md", "/experiments"), ("clusters.md", "/scratch/ada/")])
def test_the_pages_config_is_valid(tmp_path, monkeypatch, name, root):
    monkeypatch.setenv("LOGNAME", "ada")
    (config,) = re.findall(r"```toml\n(.*?)```", page(name), re.DOTALL)
    said = ckptd("check", "-c", write_config(tmp_path, config)).stdout
    assert root in said
    assert "val_loss" in said


def test_the_manual_lists_exactly_the_metrics_that_are_written(tmp_path):
    make_run(tmp_path / "exp", [1])
    once("-c", write_config(tmp_path, watch_table(), '[prometheus]\ntextfile = "out.prom"'))
    written = re.findall(r"^# TYPE (\w+)", (tmp_path / "out.prom").read_text(), re.MULTILINE)
    assert re.findall(r"^\| `(ckptd_\w+)`", page("service.md"), re.MULTILINE) == written
