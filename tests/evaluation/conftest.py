import pytest

from tests.evaluation.scoring import Script


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


@pytest.fixture
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))
