import json
import signal

import pytest

from tests.service.configs import watch_table, write_config
from tests.support import home_of, make_run, manifest_of, save, steps_in, weight_of

pytestmark = pytest.mark.slow


def averaged(run, steps):
    return (manifest_of(home_of(run) / "averaged/last2.pt") or {}).get("steps") == steps


def test_a_trainer_writes_beneath_the_mount(watch, mount):
    daemon = watch(mount.point, "--max-save", 2)
    assert "fuse" in daemon.wait_for_event("polling")["reason"]
    daemon.wait_for_event("no checkpoints yet")
    run = mount.beneath / "new" / "run"
    for step in (1, 2, 3):
        save(run / f"ckpt_{step}.pt", step, fresh=True)
    daemon.wait_for(lambda: steps_in(run) == [2, 3] and averaged(run, [2, 3]))
    save(run / "ckpt_4.pt", 4, fresh=True)
    daemon.wait_for(lambda: steps_in(run) == [3, 4] and averaged(run, [3, 4]))
    assert weight_of(home_of(run) / "averaged/last2.pt") == 3.5
    assert daemon.stop() == 0


def test_a_hung_mount_removes_nothing_and_stalls_no_other_watch(watch, mount, tmp_path):
    hung, healthy = make_run(mount.beneath / "run", [1, 2, 3]), tmp_path / "exp"
    healthy.mkdir()
    hook = f"[hooks]\non_average = {json.dumps(['touch', 'hooked'])}"
    config = write_config(tmp_path, watch_table(mount.point), watch_table(more=""), hook)
    daemon = watch("-c", config)
    daemon.wait_for(lambda: steps_in(hung) == [2, 3])

    # The workers and the hook are started only now, by a daemon that holds files open on the mount.
    mount.hang()
    save(hung / "ckpt_4.pt", 4)
    make_run(healthy, [1, 2, 3])
    daemon.wait_for(lambda: steps_in(healthy) == [2, 3] and averaged(healthy, [2, 3]), timeout=60)
    daemon.wait_for((tmp_path / "hooked").exists)
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_event("reloaded")
    assert steps_in(hung) == [2, 3, 4]

    mount.resume()
    daemon.wait_for(lambda: steps_in(hung) == [3, 4])


def test_a_mount_that_hangs_from_the_start_stalls_no_other_watch(watch, mount, tmp_path):
    hung, healthy = make_run(mount.beneath / "run", [1, 2, 3]), make_run(tmp_path / "exp", [1, 2, 3])
    mount.hang()
    daemon = watch("-c", write_config(tmp_path, watch_table(mount.point), watch_table()))
    daemon.wait_for(lambda: steps_in(healthy) == [2, 3], timeout=60)
    assert steps_in(hung) == [1, 2, 3]
    mount.resume()
    daemon.wait_for(lambda: steps_in(hung) == [2, 3])


def test_a_failing_mount_removes_nothing_until_it_is_back(watch, mount, tmp_path):
    failing, healthy = make_run(mount.beneath / "run", [1, 2, 3]), make_run(tmp_path / "exp", [1, 2])
    daemon = watch("-c", write_config(tmp_path, watch_table(mount.point), watch_table()))
    daemon.wait_for(lambda: steps_in(failing) == [2, 3])

    mount.fail()
    save(failing / "ckpt_4.pt", 4)
    daemon.wait_for_event("root is unreachable", root=str(mount.point))
    save(healthy / "ckpt_3.pt", 3)
    daemon.wait_for(lambda: steps_in(healthy) == [2, 3])
    assert steps_in(failing) == [2, 3, 4]

    mount.stop()
    mount.start()
    daemon.wait_for(lambda: steps_in(failing) == [3, 4])
    assert daemon.stop() == 0
