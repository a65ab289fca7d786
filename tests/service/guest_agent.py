"""Runs in the guest, and does what the host asks: one line of JSON in, one line of JSON out.

Emulated, Python takes many seconds to import ckptd. So that is done once, and each command is a fork.
"""

import ctypes
import gc
import importlib
import json
import os
import socket
import sys
import tempfile
import traceback

NEW_UTS_NAMESPACE = 0x04000000


def start_ckptd(arguments, output, errors, host):
    if pid := os.fork():
        return pid
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.closerange(3, 100)
    if host:
        assert ctypes.CDLL(None).unshare(NEW_UTS_NAMESPACE) == 0
        socket.sethostname(host)
    os._exit(run_ckptd(arguments))


def run_ckptd(arguments):
    from ckptd.cli import main

    sys.argv = ["ckptd", *arguments]
    try:
        main()
    except SystemExit as end:
        return end.code or 0
    except Exception:
        traceback.print_exc()
        return 70
    finally:
        sys.stdout.flush()


def answer(kind, arguments, log="", host=""):
    if kind == "start":
        return 0, str(start_ckptd(arguments, os.devnull, log, host)), ""
    if kind == "wait":
        return os.waitstatus_to_exitcode(os.waitpid(int(*arguments), 0)[1]), "", ""
    output, errors = (tempfile.mktemp() for _ in range(2))
    if kind == "sh":
        # A server that the script starts would keep a pipe open, so the output goes to files.
        script = f"exec > {output} 2> {errors}\n{arguments[0]}"
        pid = os.posix_spawn("/bin/sh", ["sh", "-ec", script], os.environ)
    else:
        pid = start_ckptd(arguments, output, errors, host)
    status = os.waitpid(pid, 0)[1]
    with open(output) as printed, open(errors) as said:
        return os.waitstatus_to_exitcode(status), printed.read(), said.read()


if __name__ == "__main__":
    port, line = os.open(sys.argv[1], os.O_RDWR), b""
    # This reads a run and changes nothing, and so loads what the other commands need.
    run_ckptd(["plan", "--json", "-c", "/host/sample/config.toml"])
    for name in (
        "daemon.supervisor",
        "daemon.logs",
        "cli.commands.watch",
        "cli.commands.trash",
        "cli.commands.pin",
        "api.trash.entries",
    ):
        importlib.import_module(f"ckptd.{name}")
    gc.freeze()
    # A worker lowers its priority to this, and would starve beside a daemon that emulation keeps busy.
    os.nice(10)
    os.write(port, b"[]\n")
    while data := os.read(port, 65536):
        if (line := line + data).endswith(b"\n"):
            reply, line = json.dumps(answer(**json.loads(line))).encode() + b"\n", b""
            while reply:
                reply = reply[os.write(port, reply) :]
