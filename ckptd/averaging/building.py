"""Compiles `kernel.c`. An install runs this through `hatch_build.py`, and a checkout can run it as a script.

It imports nothing of ckptd, since a build has none of its dependencies.
"""

import hashlib
import os
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("kernel.c")
# These come after the user's own flags, because the results must not depend on those.
_FLAGS = "-O3 -fno-fast-math -ffp-contract=off -fno-trapping-math -fno-strict-aliasing -fPIC -shared"


def library_name() -> str:
    """It holds a hash of the source, so a library that was built from another version is never found."""
    digest = hashlib.sha256(SOURCE.read_bytes() + _FLAGS.encode()).hexdigest()
    return f"kernel-{os.uname().machine}-{digest[:16]}.so"


def command(compiler: str, out: Path) -> list[str]:
    import shlex

    return [*shlex.split(compiler), *_FLAGS.split(), "-o", str(out), str(SOURCE)]


def build(directory: Path) -> Path | None:
    """The library in `directory`, compiled unless it is there. On failure it says why and returns None."""
    import shutil
    import subprocess

    library = directory / library_name()
    if library.exists():
        return library
    compiler = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    unfinished = library.with_name(f"kernel-{os.getpid()}.unfinished.so")
    try:
        subprocess.run(command(compiler, unfinished), check=True)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        unfinished.unlink(missing_ok=True)
        print(f"ckptd's kernel was not built, so torch will do its work: {error}", file=sys.stderr)
        return None
    unfinished.replace(library)
    for earlier in set(directory.glob(f"kernel-{os.uname().machine}-*.so")) - {library}:
        earlier.unlink(missing_ok=True)
    return library


if __name__ == "__main__":
    sys.exit(build(SOURCE.parent) is None)
