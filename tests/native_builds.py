"""The test-only native modules: the CUDA kernels compiled for the host, and sanitized builds."""

import fcntl
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SANITIZED = bool(os.environ.get("FASTHEADS_TEST_SANITIZED"))


def build(module, sanitized):
    import pybind11

    folder = ROOT / "build" / f"tests-{sys.implementation.cache_tag}{'-sanitized' * sanitized}"
    folder.mkdir(parents=True, exist_ok=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""}
    configure = [
        *("cmake", "-G", "Ninja", "-S", ROOT, "-B", folder),
        "-DCMAKE_BUILD_TYPE=" + ("" if sanitized else "Release"),
        "-DFASTHEADS_CUDA=0",
        "-DFASTHEADS_EMULATOR=ON",
        f"-DFASTHEADS_SANITIZE={int(sanitized)}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    with open(folder / "lock", "w") as lock:  # test processes run side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "build.ninja").exists():
            subprocess.run(configure, check=True, env=environment, stdout=sys.__stderr__)
        subprocess.run(
            ["ninja", "-C", folder, module], check=True, env=environment, stdout=sys.__stderr__
        )
    return next(folder.glob(f"{module}.*.so"))


def sanitized_environment():
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # ASan must find the C++ runtime as it starts
    ]
    return os.environ | {
        "FASTHEADS_TEST_SANITIZED": "1",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch keep memory until exit
        "CUDA_VISIBLE_DEVICES": "",
    }


@functools.cache
def load(module):
    spec = importlib.util.spec_from_file_location(module, build(module, SANITIZED))
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
