"""Real daemons and a real S3 server, with kills, cuts and refusals."""

import signal
import socket
import threading
from contextlib import suppress
from datetime import timedelta

import pytest

import ckptd
from ckptd.remote.aws import store_options
from ckptd.remote.catalogue import verify
from ckptd.remote.manifest import UNFINISHED
from tests import support
from tests.inprocess import configured, reconcile
from tests.mirror.server import KEY, SECRET
from tests.mirror.support import copies, mirrored, steps, stored, train
from tests.support import steps_in

pytestmark = pytest.mark.slow

# About 19 MB, which is three parts. At the slow rate, an upload is still under way when a test looks.
LARGE, SLOW = 400_000, 'bandwidth = "3MB"'
LOCAL = 'verify = "structure"\nkeep = { max_save = 1, trash_for = "0s" }'
KEY_OF_NEWEST = "lab/run/ckpt_2.pt"


def two_saves(run):
    train(run, {1: 0.1})
    return train(run, {2: 0.1}, size=LARGE)


def nothing_is_lost(run, bucket, saved):
    assert (steps(bucket.url), steps_in(run)) == ([1, 2], [2])
    assert {name: bucket.read(f"lab/run/{name}") for name in saved} == saved
    assert not any(each.damage for each in verify(bucket.url))
    assert not bucket.uploads(KEY_OF_NEWEST) and not [key for key in bucket.objects() if UNFINISHED in key]


def contents(run):
    return {path.name: path.read_bytes() for path in run.glob("ckpt_*.pt")}


def test_after_a_kill_no_half_copy_counts_and_the_next_start_aborts_the_upload(run, bucket, watch, tmp_path):
    saved = contents(two_saves(run))
    daemon = watch("-c", configured(run, mirrored(bucket.url, local=LOCAL, mirror=SLOW)))
    daemon.wait_for(lambda: bucket.uploads(KEY_OF_NEWEST))
    workers = daemon.workers()
    daemon.stop(signal.SIGKILL)
    support.wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
    assert bucket.uploads(KEY_OF_NEWEST) and steps_in(run) == [1, 2]
    assert ckptd.fetch(f"{bucket.url}/run", tmp_path / "new", missing_ok=True) is None
    reconcile(run, mirrored(bucket.url, local=LOCAL))
    nothing_is_lost(run, bucket, saved)


def test_a_server_that_is_down_is_waited_for_and_the_lag_is_shown(run, bucket, watch, tmp_path):
    saved, metrics, errors = contents(two_saves(run)), tmp_path / "ckptd.prom", tmp_path / "errors"
    others = f'[prometheus]\ntextfile = "{metrics}"\n[hooks]\non_error = ["tee", "-a", "{errors}"]'
    bucket.server.kill()
    daemon = watch("-c", configured(run, mirrored(bucket.url, local=LOCAL, mirror=others)))
    daemon.wait_for(lambda: errors.exists() and "job failed" in errors.read_text())

    def gauge(name):
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        return next(
            (float(line.split()[-1]) for line in lines if line.startswith(f"ckptd_mirror_{name}")), None
        )

    daemon.wait_for(lambda: gauge("failing") == 1)
    assert (gauge("waiting_uploads"), gauge("waiting_bytes")) == (2, sum(map(len, saved.values())))
    assert "behind by 2 uploads" in support.ckptd("status", run).stdout
    assert steps_in(run) == [1, 2]
    bucket.server.start()
    daemon.wait_for(lambda: steps_in(run) == [2] and gauge("waiting_uploads") == 0)
    nothing_is_lost(run, bucket, saved)


class Link:
    """Forwards to a port on loopback, and drops a connection that has carried over `limit` one way."""

    def __init__(self, port, limit):
        self.limit, self.cuts, self._port = limit, 0, port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        carried = 0
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                if (carried := carried + len(data)) > self.limit:
                    self.cuts += 1
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def test_a_connection_that_is_cut_leaves_no_half_copy_on_either_side(run, bucket, monkeypatch, tmp_path):
    saved, link, new = contents(two_saves(run)), Link(bucket.server.port, 1 << 20), tmp_path / "new"
    monkeypatch.setenv("AWS_ENDPOINT_URL", link.endpoint)
    monkeypatch.setattr("ckptd.remote.bucket.PATIENCE", timedelta(seconds=1))
    hasty = mirrored(bucket.url, local=LOCAL, mirror='timeout = "2s"')
    support.wait_for(lambda: reconcile(run, hasty, may_fail=True).failed and link.cuts)
    assert (copies(bucket.url), steps_in(run)) == ([], [1, 2])

    link.limit = float("inf")
    reconcile(run, mirrored(bucket.url, local=LOCAL))
    nothing_is_lost(run, bucket, saved)

    link.limit = 1 << 20
    with pytest.raises(ckptd.CkptdError, match="cannot be used"):
        ckptd.fetch(f"{bucket.url}/run", new, missing_ok=True)
    assert steps_in(new) == []
    link.limit = float("inf")
    assert ckptd.fetch(f"{bucket.url}/run", new).read_bytes() == saved["ckpt_2.pt"]
    link.listener.close()


def test_refused_credentials_fail_at_once_lose_nothing_and_are_written_nowhere(
    run, bucket, monkeypatch, tmp_path
):
    secret = "a-wrong-secret-that-must-not-leak"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    config = configured(train(run, {1: 0.1, 2: 0.1}), mirrored(bucket.url, local=LOCAL))
    said = support.ckptd("watch", "--once", "-v", "-c", config, status=1).stderr
    assert "refuses access (SignatureDoesNotMatch" in said and "2 uploads" in said
    with pytest.raises(ckptd.CkptdError, match="refuses access") as refusal:
        ckptd.fetch(f"{bucket.url}/run", tmp_path / "new", missing_ok=True)
    assert (steps_in(run), bucket.objects()) == ([1, 2], [])
    written = "".join(
        [said, str(refusal.value), *(each.read_text() for each in (run / ".ckptd").glob("*.json*"))]
    )
    assert secret not in written and KEY not in written


def test_a_bucket_that_does_not_exist_is_no_first_start(bucket, tmp_path):
    with pytest.raises(ckptd.CkptdError, match="NoSuchBucket"):
        ckptd.fetch(f"s3://{bucket.name}-misspelt/lab/run", tmp_path / "new", missing_ok=True)


def test_once_gives_up_at_its_timeout_and_the_next_cleans_up(run, bucket):
    saved = contents(two_saves(run))
    config = configured(run, mirrored(bucket.url, local=LOCAL, mirror='bandwidth = "100kB"\ntimeout = "4s"'))
    [left] = [each for each in support.once("-c", config, status=1) if each["event"] == "mirror is behind"]
    assert "2 uploads" in left["reason"] and "mirror.timeout" in left["reason"]
    [planned] = support.plan(run)
    assert [each["action"] for each in planned["mirror"]["copies"]] == ["upload"] * 2
    assert planned["checkpoints"][0]["waits_for"] == "mirrored"
    reconcile(run, mirrored(bucket.url, local=LOCAL))
    nothing_is_lost(run, bucket, saved)


def test_a_profile_gives_the_keys_and_the_endpoint(run, bucket, monkeypatch, tmp_path):
    lines = [
        f"aws_access_key_id = {KEY}",
        f"aws_secret_access_key = {SECRET}",
        f"endpoint_url = {bucket.server.endpoint}",
    ]
    (tmp_path / "aws").write_text("\n".join(["[profile lab]", *lines]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    # Checked before any request, so that a fault here cannot send one anywhere else.
    options = store_options(bucket.name)
    assert (options["endpoint"], options["credential_provider"]()["access_key_id"]) == (
        bucket.server.endpoint,
        KEY,
    )
    reconcile(train(run, {1: 0.1}), mirror=bucket.url, average="none")
    assert stored(bucket.url, "ckpt_1.pt") == (run / "ckpt_1.pt").read_bytes()
