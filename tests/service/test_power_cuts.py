import pytest

from tests.service.guest import missing
from tests.service.power_cuts import COMMANDS, PowerCuts

pytestmark = [pytest.mark.slow, pytest.mark.guest, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def cuts(tmp_path_factory):
    if reason := missing():
        pytest.skip(reason)
    started = PowerCuts(tmp_path_factory.mktemp("guest"), seed=0)
    yield started
    started.guest.cut_power()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_power_cut_loses_nothing(cuts, command):
    cuts.cut(command)
