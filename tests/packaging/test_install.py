"""Installs the package as a user would, away from the checkout, and runs the main job with it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from ckptd.averaging import building
from tests.support import make_run, steps_in, weight_of

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is now."""
    copy = tmp_path_factory.mktemp("source") / "ckptd"
    shutil.copytree(
        CHECKOUT,
        copy,
        symlinks=True,
        ignore=shutil.ignore_patterns(".git", ".venv*", "*_cache", "__pycache__", "build", "dist"),
    )
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def dist(repository):
    """The source archive, and the wheel that is built from it."""
    run(sys.executable, "-m", "build", cwd=repository)
    return next(repository.glob("dist/*.tar.gz")), next(repository.glob("dist/*.whl"))


def test_both_archives_hold_the_units_the_example_config_and_the_typing_marker(dist):
    with tarfile.open(dist[0]) as source, zipfile.ZipFile(dist[1]) as wheel:
        for names in (source.getnames(), wheel.namelist()):
            wanted = {
                "ckptd.service",
                "ckptd@.service",
                "ckptd-once.timer",
                "config.example.toml",
                "py.typed",
            }
            assert wanted <= {os.path.basename(name) for name in names}


def libraries_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return [name for name in archive.namelist() if name.endswith(".so")]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_wheel_holds_the_kernel_and_is_for_this_platform_and_any_python(dist):
    assert libraries_in(dist[1]) == [f"ckptd/averaging/{building.library_name()}"]
    assert dist[1].name.endswith(f"-py3-none-linux_{os.uname().machine}.whl")
    with tarfile.open(dist[0]) as source:
        assert not any(name.endswith(".so") for name in source.getnames())


def test_with_no_compiler_the_wheel_is_pure_python(repository, tmp_path):
    environment = os.environ | {"CC": "no-such-compiler"}
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, cwd=repository, env=environment)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert libraries_in(wheel) == []


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_main_job(repository, dist, tmp_path, origin):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    scripts = tmp_path / "env/bin"
    # The user has their own torch. Only that is borrowed, so an undeclared dependency shows.
    site = Path(
        run(scripts / "python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    )
    for pattern in ("torch", "torchgen", "functorch", "torch-*.dist-info"):
        for each in Path(sysconfig.get_path("purelib")).glob(pattern):
            (site / each.name).symlink_to(each)
    run(
        scripts / "pip",
        "install",
        "--no-compile",
        dist[1] if origin == "wheel" else f"git+{repository.as_uri()}",
        cwd=tmp_path,
    )

    assert ("(C kernel" in run(scripts / "ckptd", "--version", cwd=tmp_path)) == bool(shutil.which("cc"))
    exp = make_run(tmp_path / "exp", [1, 2, 3, 4], [0.1, 0.5, 0.2, 0.9])
    run(
        scripts / "ckptd",
        "watch",
        "--once",
        exp,
        "--max-save",
        2,
        "--best-by",
        "val_loss",
        "--set",
        "rotates=false",
        cwd=tmp_path,
    )
    assert (steps_in(exp), weight_of(exp / "averaged/best2.val_loss.pt")) == ([1, 3, 4], 2)
    assert f"ExecStart={scripts}" in run(scripts / "ckptd", "service", "show", cwd=tmp_path).replace('"', "")
    assert str(site) in run(scripts / "python", "-c", "import ckptd; print(ckptd.__file__)", cwd=tmp_path)
