"""On a real Linux NFS server and its clients, all in one emulated guest.

The server exports /disk/export. Each version is mounted twice, as by two hosts, with caches of their own.
"""

import base64
import io
import json
from itertools import count

import pytest

from tests.service.configs import LIGHT
from tests.service.guest import PATIENCE, Guest, missing
from tests.support import make_run, save, save_directory, wait_for, weight_of

pytestmark = [pytest.mark.slow, pytest.mark.guest, pytest.mark.timeout(1800)]

SERVER = """
for module in $(cat /guest/modules/nfs); do insmod /guest/modules/$module; done
mkdir -p /var/lib/nfs/sm /var/lib/nfs/sm.bak /var/lib/nfs/v4recovery /run/rpcbind /disk/export
ln -s /run /var/run
touch /etc/exports /var/lib/nfs/etab /var/lib/nfs/rmtab
mount -t nfsd nfsd /proc/fs/nfsd
for each in nfsd/nfsv4leasetime nfsd/nfsv4gracetime; do echo 10 > /proc/fs/$each; done
echo 10 > /proc/sys/fs/nfs/nlm_grace_period
rpcbind
rpc.statd --no-notify
exportfs -o rw,fsid=0,no_root_squash,no_subtree_check 127.0.0.1:/disk/export
rpc.mountd
rpc.nfsd 4
"""
MOUNTS = {
    **{f"/mnt/3/{name}": "127.0.0.1:/disk/export -o vers=3" for name in "ab"},
    "/mnt/4.2/a": "127.0.0.1:/ -o vers=4.2",
    # Mounts of one minor version are one client to the server, which then tells neither of the other's
    # changes to a delegated file. So the second host is played by 4.1.
    "/mnt/4.2/b": "127.0.0.1:/ -o vers=4.1",
    # Here each mount keeps its locks to itself, as GPFS does. Version 4 has no such option.
    **{f"/mnt/nolock/{name}": "127.0.0.1:/disk/export -o vers=3,nolock" for name in "ab"},
}
VERSIONS = ("3", "4.2")
both_versions = pytest.mark.parametrize("version", VERSIONS)
numbers = count()


def keeping(count):
    return "--max-save", count, "--set", "rotates=false"


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    if reason := missing():
        pytest.skip(reason)
    guest = Guest(tmp_path_factory.mktemp("guest"))
    make_run(guest.files / "files", [1, 2, 3])
    for step in (1, 2, 3):
        save_directory(guest.files / "directories", step)
    for step in (4, 5, 6):
        save(guest.files / f"later/ckpt_{step}.pt", step)
    (guest.files / "light.toml").write_text(LIGHT)
    guest.start()
    guest.sh(SERVER)
    for point, source in MOUNTS.items():
        where, _, options = source.partition(" ")
        guest.sh(f"mkdir -p {point}; mount.nfs {where} {point} {options},nosharecache,timeo=20")
    yield guest
    guest.cut_power()


class Daemon:
    def __init__(self, guest, *arguments, host=""):
        self._guest, self._log = guest, f"/tmp/log{next(numbers)}"
        guest.sh(f"touch {self._log}")
        self.pid = guest.ask("start", "watch", "--log-json", *arguments, log=self._log, host=host).stdout
        self.running = True

    def said(self):
        return self._guest.sh(f"cat {self._log}")

    def seen(self, name):
        events = map(json.loads, self.said().split("\n")[:-1])
        return [each for each in events if name in (each["event"], each["level"])]

    def wait_for(self, condition):
        # The pause leaves the guest's one processor to the daemon.
        return wait_for(lambda: self._guest.sh("sleep 3") or condition(), self.said, timeout=PATIENCE)

    def stop(self, signal="TERM"):
        self.running = False
        self._guest.sh(f"kill -{signal} {self.pid}")
        return self._guest.ask("wait", self.pid, status=None).returncode


@pytest.fixture
def start(guest):
    daemons = []
    yield lambda *arguments, **more: daemons.append(Daemon(guest, *arguments, **more)) or daemons[-1]
    for daemon in daemons:
        if daemon.running:
            daemon.stop("KILL")


def new_root(guest, version, sample):
    """Returns the root's path on the first mount. It holds one run, called `run`."""
    root = f"/mnt/{version}/a/root{next(numbers)}"
    guest.sh(f"mkdir {root}; cp -a /host/{sample} {root}/run; cp /host/light.toml {root}/ckptd.toml")
    return root


def on(mount, path):
    """The same path on another mount, or with "server" as the server has it."""
    _, _, version, _, rest = path.split("/", 4)
    return f"/disk/export/{rest}" if mount == "server" else f"/mnt/{version}/{mount}/{rest}"


def steps(guest, root):
    names = guest.listing(on("server", f"{root}/run"))
    return [int(name.removesuffix(".pt")[-1]) for name in names if name.startswith(("ckpt_", "checkpoint-"))]


def add(guest, root, step):
    guest.sh(f"cp -a /host/later/ckpt_{step}.pt {on('server', root)}/run")


@both_versions
def test_directories_are_removed_restored_pinned_and_purged(guest, version):
    root = new_root(guest, version, "directories")
    guest.ckptd("pin", f"{root}/run/checkpoint-2")
    guest.ckptd("watch", "--once", root, *keeping(1))
    assert steps(guest, root) == [2, 3]
    guest.ckptd("trash", "restore", on("b", f"{root}/run/checkpoint-1"))
    guest.sh(f"diff -r /host/directories {on('server', root)}/run")
    guest.ckptd("unpin", f"{root}/run/checkpoint-2")
    guest.ckptd("watch", "--once", root, *keeping(1))
    assert steps(guest, root) == [1, 3]
    guest.ckptd("trash", "empty", root)
    assert guest.sh(f"find {on('server', root)} -path '*/trash/*'") == ""


def hold_open(guest, file):
    """Returns the reader's process id."""
    return guest.sh(f"exec 3< {file}; sleep 1000 > /dev/null 2>&1 & echo $!")


@both_versions
def test_a_directory_that_this_host_is_reading_waits(guest, version):
    root = new_root(guest, version, "directories")
    reader = hold_open(guest, f"{root}/run/checkpoint-1/model.safetensors")
    assert "is reading it" in guest.ckptd("watch", "--once", root, *keeping(1)).stderr
    assert steps(guest, root) == [1, 3]
    guest.sh(f"kill {reader}")


@both_versions
@pytest.mark.parametrize("mount", ["a", "b"])
def test_an_open_file_can_be_read_from_the_trash_and_is_purged_in_the_end(guest, version, mount):
    root = new_root(guest, version, "files")
    reader = hold_open(guest, on(mount, f"{root}/run/ckpt_1.pt")).strip()
    guest.ckptd("watch", "--once", root, *keeping(2))
    assert steps(guest, root) == [2, 3]
    guest.sh(f"cmp /host/files/ckpt_1.pt /proc/{reader}/fd/3")
    # On the reader's own mount, the file lives on under a name like .nfs0001 until it is closed.
    guest.ckptd("trash", "empty", root)
    guest.ckptd("watch", "--once", root, *keeping(2))
    guest.sh(f"kill {reader}")
    guest.ckptd("watch", "--once", root, *keeping(2))
    assert guest.sh(f"find {on('server', root)} -path '*/trash/*'") == ""


def test_averages_are_published(guest):
    """Both versions share one worker, since an emulated one takes minutes to import torch."""
    roots = [new_root(guest, version, "files") for version in VERSIONS]
    said = guest.ckptd("watch", "--once", "--log-json", "--average", "last:2", *roots).stderr
    outputs = [each["output"] for each in map(json.loads, said.splitlines()) if each["event"] == "average"]
    assert len(outputs) == 2
    for output in outputs:
        published = base64.b64decode(guest.sh(f"base64 {on('b', output)}"))
        assert weight_of(io.BytesIO(published)) == 2.5


@both_versions
def test_a_daemon_polls_and_outlasts_its_server(guest, start, version):
    root = new_root(guest, version, "files")
    daemon = start(root, *keeping(2))
    daemon.wait_for(lambda: len(daemon.seen("remove")) == 1)
    assert daemon.seen("polling")
    guest.sh("rpc.nfsd 0")
    try:
        add(guest, root, 4)
        # The outage outlasts several polls, the client's timeout and the server's lease.
        guest.sh("sleep 15")
        assert steps(guest, root) == [2, 3, 4]
    finally:
        guest.sh("rpc.nfsd 4")
    daemon.wait_for(lambda: steps(guest, root) == [3, 4])
    assert (daemon.seen("error"), daemon.stop()) == ([], 0)


@pytest.mark.parametrize("version", [*VERSIONS, "nolock"])
def test_of_two_hosts_one_acts_and_the_other_takes_over(guest, start, version):
    root = new_root(guest, version, "files")
    first = start(root, *keeping(2), host="one")
    first.wait_for(lambda: steps(guest, root) == [2, 3])
    second = start(on("b", root), *keeping(2), host="two")
    assert "one" in second.wait_for(lambda: second.seen("standing by"))[0]["reason"]
    assert first.stop() == 0
    add(guest, root, 4)
    second.wait_for(lambda: steps(guest, root) == [3, 4])
    assert second.seen("took over")
    assert first.seen("error") + second.seen("error") == []
