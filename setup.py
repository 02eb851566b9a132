"""Builds the native modules with CMake. The metadata is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        package = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        # A module left by an earlier build with other settings must not be shipped.
        for stale in package.glob("_cuda.*.so"):
            stale.unlink()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "FASTHEADS_CUDA": os.environ.get("FASTHEADS_CUDA", "auto"),
            "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
        }
        # --fresh: the cache names tools in pip's last build environment, which is gone.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp]
        subprocess.run([*configure, *(f"-D{k}={v}" for k, v in settings.items())], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)

    def copy_extensions_to_source(self) -> None:
        for stale in (ROOT / "fastheads").glob("_cuda.*.so"):
            stale.unlink()
        for module in (Path(self.build_lib) / "fastheads").glob("_c*.so"):
            self.copy_file(str(module), str(ROOT / "fastheads" / module.name))


setup(ext_modules=[Extension("fastheads._cpu", sources=[])], cmdclass={"build_ext": CMakeBuild})
