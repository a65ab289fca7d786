"""Runs a command as another user: `unshare --mount python as_user.py UID GROUP TREE COMMAND...`.

The interpreter, the checkout and the test's tree may lie below directories that only root can enter. Within
this mount namespace alone, each such directory is covered by an open one that holds just those.
"""

import os
import subprocess
import sys
from pathlib import Path


def open_up(needed):
    handles = {path: os.open(path, os.O_PATH) for path in needed}
    for path, fd in sorted(handles.items()):
        closed = next(
            (each for each in path.parents[::-1] if each.exists() and not each.stat().st_mode & 1), None
        )
        if closed:
            subprocess.run(["mount", "-n", "-t", "tmpfs", "-o", "mode=755", "none", closed], check=True)
        if not path.exists():
            path.mkdir(parents=True)
            command = ["mount", "-n", "--no-canonicalize", "--bind", f"/proc/self/fd/{fd}", path]
            subprocess.run(command, pass_fds=[fd], check=True)


if __name__ == "__main__":
    uid, group, tree, *command = sys.argv[1:]
    os.umask(0o022)
    open_up({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2], tree)})
    os.chdir(tree)
    os.setgroups([int(group)])
    os.setgid(int(uid))
    os.setuid(int(uid))
    # The strictest that a user may have. It must not show in a shared run.
    os.umask(0o077)
    name = f"user{uid}"
    environment = {"PATH": os.environ["PATH"], "USER": name, "LOGNAME": name, "HOME": "/nonexistent"}
    os.execvpe(command[0], command, environment)
