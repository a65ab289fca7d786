"""Makes systemd PID 1 of the private namespaces that this runs in: `python boot_systemd.py TREE`.

TREE becomes /srv. Everything that systemd or a test writes elsewhere is a private copy, and none of the
machine's own units can start.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TARGETS = ("basic", "sysinit", "shutdown", "sockets", "timers", "multi-user", "default")
SETUP = """
mount --no-canonicalize --bind "/proc/self/fd/$1" /srv
for each in /run /var/log /var/lib/systemd /home /dev /usr/local/sbin; do
    mount -t tmpfs -o mode=755 none $each
done
for each in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0; do
    (IFS=:; set -- $each; mknod -m 666 "/dev/$1" c "$2" "$3")
done
mkdir -m 1777 /dev/shm
mkdir /run/etc /run/work /run/units
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work none /etc
mount -t sysfs -o ro none /sys
mount -t cgroup2 none /sys/fs/cgroup
mount --bind -o ro /proc/sys /proc/sys
useradd --create-home alice
useradd --create-home bob
echo 0123456789abcdef0123456789abcdef > /etc/machine-id
"""


def install_ckptd():
    """In /run/ckptd, since the checkout may lie where other users or a unit cannot see it."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "/run/ckptd"], check=True)
    sources = [
        HERE.parents[1],
        *(each for each in sys.path if each.endswith("-packages") and os.path.isdir(each)),
    ]
    (site,) = Path("/run/ckptd").glob("lib/*/site-packages")
    for number, source in enumerate(sources):
        (site / f"source{number}").mkdir()
        subprocess.run(["mount", "--bind", "-o", "ro", source, site / f"source{number}"], check=True)
    (site / "sources.pth").write_text("".join(f"source{number}\n" for number in range(len(sources))))


if __name__ == "__main__":
    assert os.getpid() == 1
    os.umask(0o022)
    tree = os.open(sys.argv[1], os.O_PATH)
    subprocess.run(["sh", "-ec", SETUP, "sh", str(tree)], pass_fds=[tree], check=True)
    install_ckptd()
    runpy.run_path(HERE / "as_user.py")["open_up"]({Path(sys.base_prefix).resolve()})
    for each in ("/tmp", "/var/tmp"):
        subprocess.run(["mount", "-t", "tmpfs", "none", each], check=True)
    for name in TARGETS:
        Path(f"/run/units/{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    Path("/run/units/basic.target").write_text(
        "[Unit]\nDefaultDependencies=no\nWants=systemd-journald.service\n"
    )
    for name in ("systemd-journald.service", "systemd-journald.socket"):
        shutil.copy(f"/lib/systemd/system/{name}", "/run/units")
    os.chdir("/")
    environment = {"container": "other", "SYSTEMD_UNIT_PATH": "/run/units"}
    os.execve("/lib/systemd/systemd", ["systemd", "--system", "--unit=basic.target"], environment)
