"""An emulated Linux machine with an ext4 disk and no network. `.ci/guest` builds it.

It sees this machine's /usr, Python and checkout, read-only and at their own paths.
"""

import compileall
import json
import os
import select
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.service.configs import REPOSITORY, watch_table, write_config
from tests.support import make_run

IMAGE = REPOSITORY / "build/guest"
QEMU = "qemu-system-x86_64"
MKFS = shutil.which("mkfs.ext4", path=f"{os.environ['PATH']}:/usr/sbin")
# No one command takes nearly this long, even on a busy machine.
PATIENCE = 1200


def missing():
    """Why no guest can be started here, if so."""
    if not (shutil.which(QEMU) and MKFS and (IMAGE / "initramfs").exists()):
        return "the guest needs qemu-system-x86 and e2fsprogs, and is built by .ci/guest"
    return ""


class GuestDownError(Exception):
    pass


class Guest:
    """What is put in `files` before a start, the guest finds in /host."""

    def __init__(self, home):
        self.files, self.disk, self._console = home / "files", home / "disk", home / "console"
        make_run(self.files / "sample/exp", [1, 2], [0.2, 0.1])
        write_config(self.files / "sample", watch_table())
        subprocess.run(
            [MKFS, "-q", "-E", "lazy_itable_init=0", self.disk, "256M"], check=True, stdout=subprocess.PIPE
        )
        # The guest could not keep what it compiled.
        compileall.compile_dir(REPOSITORY / "ckptd", quiet=1)
        wanted = {Path(each).resolve() for each in ("/usr", sys.base_prefix, sys.prefix, REPOSITORY)}
        wanted |= {
            Path(each).resolve() for each in sys.path if each.endswith("-packages") and os.path.isdir(each)
        }
        tops = sorted(each for each in wanted if not wanted.intersection(each.parents))
        self._shares = {f"share{number}": path for number, path in enumerate(tops)}
        (self.files / "shares").write_text("".join(f"{tag} {path}\n" for tag, path in self._shares.items()))
        agent = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("guest_agent.py"))])
        (self.files / "start").write_text(
            f"export PATH=/usr/bin:/guest/bin:$PATH LANG=C.UTF-8\nexec {agent} /dev/vport*\n"
        )

    def start(self):
        shares = [
            f"local,path={path},mount_tag={tag},security_model=none,readonly=on,multidevs=remap"
            for tag, path in {"host": self.files, **self._shares}.items()
        ]
        options = [
            *("-accel", "tcg", "-cpu", "Nehalem", "-m", "1500M", "-nic", "none", "-nodefaults", "-no-reboot"),
            *("-display", "none", "-serial", f"file:{self._console}"),
            *("-kernel", IMAGE / "kernel", "-initrd", IMAGE / "initramfs"),
            # A busy host can make the kernel's test of its timer fail.
            *(
                "-append",
                "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check init_on_alloc=0",
            ),
            *("-drive", f"file={self.disk},format=raw,if=virtio"),
            *(
                "-chardev",
                "stdio,id=agent",
                "-device",
                "virtio-serial",
                "-device",
                "virtserialport,chardev=agent",
            ),
            *(word for share in shares for word in ("-virtfs", share)),
        ]
        self._process = subprocess.Popen([QEMU, *options], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._reply()

    def cut_power(self):
        """All that the guest has not written to its disk is lost."""
        self._process.kill()
        self._process.wait()

    def _reply(self):
        answered = select.select([self._process.stdout], [], [], PATIENCE)[0]
        if not answered or not (line := self._process.stdout.readline()).endswith(b"\n"):
            self.cut_power()
            raise GuestDownError(self._console.read_text(errors="replace")[-2000:])
        return json.loads(line)

    def ask(self, kind, *arguments, status=0, **more):
        request = json.dumps({"kind": kind, "arguments": list(map(str, arguments)), **more})
        self._process.stdin.write(f"{request}\n".encode())
        self._process.stdin.flush()
        done = subprocess.CompletedProcess(arguments, *self._reply())
        assert "Traceback" not in done.stderr, done.stderr
        assert status in (None, done.returncode), done
        return done

    def sh(self, script, **options):
        return self.ask("sh", script, **options).stdout

    def listing(self, directory):
        return self.sh(f"ls {directory}").split()

    def ckptd(self, *arguments, **options):
        return self.ask("ckptd", *arguments, **options)
