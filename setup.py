"""Builds the native modules with CMake. The metadata is in pyproject.toml."""

import ctypes
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CUDA = os.environ.get("FASTHEADS_CUDA", "auto")
PYPI_NVCC = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"


def system_nvcc() -> str | None:
    folders = [os.environ.get("PATH", "")]
    if "CUDA_HOME" in os.environ:
        folders.insert(0, os.path.join(os.environ["CUDA_HOME"], "bin"))
    return shutil.which(os.environ.get("CUDACXX", "nvcc"), path=os.pathsep.join(folders))


def has_driver_for_cuda_13() -> bool:
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return False
    return version.value >= 13000


def needs_pypi_nvcc() -> bool:
    return not system_nvcc() and (CUDA == "1" or (CUDA == "auto" and has_driver_for_cuda_13()))


def pypi_nvcc() -> str | None:
    """pip has put it in the build environment, unless the build is not isolated."""
    for package in metadata.distributions(name="nvidia-cuda-nvcc"):
        return str(package.locate_file("nvidia/cu13/bin/nvcc"))
    return None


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
            "FASTHEADS_CUDA": CUDA,
            "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
        }
        if nvcc := pypi_nvcc() if needs_pypi_nvcc() else system_nvcc():
            settings["NVCC"] = nvcc
        # --fresh: the cache names tools in pip's last build environment, which is gone.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp]
        subprocess.run([*configure, *(f"-D{k}={v}" for k, v in settings.items())], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)

    def copy_extensions_to_source(self) -> None:
        for stale in (ROOT / "fastheads").glob("_cuda.*.so"):
            stale.unlink()
        for module in (Path(self.build_lib) / "fastheads").glob("_c*.so"):
            self.copy_file(str(module), str(ROOT / "fastheads" / module.name))


setup(
    ext_modules=[Extension("fastheads._cpu", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[PYPI_NVCC] if needs_pypi_nvcc() else [],
)
