"""Builds the averaging kernel into a wheel, or beside its source for an editable install.

Where there is no C compiler the wheel is pure Python, and torch does the kernel's work.
"""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "ckptd/averaging"


class KernelHook(BuildHookInterface):
    def initialize(self, version, build_data):
        build = runpy.run_path(str(Path(self.root, PACKAGE, "building.py")))["build"]
        self._directory = tempfile.TemporaryDirectory()
        if version == "editable":
            build(Path(self.root, PACKAGE))
        elif library := build(Path(self._directory.name)):
            build_data["force_include"][str(library)] = f"{PACKAGE}/{library.name}"
            build_data["pure_python"] = False
            # ctypes loads the library, so it fits every version of Python.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version, build_data, artifact_path):
        self._directory.cleanup()
