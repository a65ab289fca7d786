import pytest

from tests.trainers.live import Live
from tests.trainers.process import Script


@pytest.fixture(scope="module")
def script(request):
    """The process of the script that the test module names in `SCRIPT`."""
    script = Script(request.module.SCRIPT, getattr(request.module, "HIDDEN", ()))
    yield script
    script.close()


@pytest.fixture
def live(tmp_path, watch, script):
    return lambda *arguments: Live(tmp_path, watch, script, *arguments)
