"""`make gpu-check`: builds, tests, sanitizes and benchmarks on the present GPU, into one JSON file.

It installs nothing and needs no network. Every stage has a deadline, and runs whatever became of the
ones before it. With no GPU it rehearses: the same stages, on small inputs on the CPU.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pybind11
import torch

ROOT = Path(__file__).resolve().parents[1]
HAS_GPU = torch.cuda.is_available()
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--rootdir", str(ROOT)]
FASTHEADS = [sys.executable, "-m", "fastheads"]
# Seconds from the start by which each phase must end. The last leaves time to write the file.
BUILD_END, TESTS_END, BENCHMARKS_END = (90, 270, 465) if HAS_GPU else (600, 900, 1200)

Stage = dict[str, Any]


class Check:
    def __init__(self, work: Path, output: Path) -> None:
        self.work, self.output = work, output
        self.start = time.monotonic()
        self.report: dict[str, Any] = {"rehearsal": not HAS_GPU, "stages": [], "benchmarks": []}
        self.environment = os.environ | {
            "PYTHONPATH": str(work),
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic mode
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def stage(self, name: str, command: list[str], end: float, **environment: str) -> Stage:
        began, log = self.elapsed(), self.work / f"{name.replace(' ', '-')}.log"
        with log.open("w") as stream:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.work,
                    env=self.environment | environment,
                    stdout=stream,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                status = "passed" if process.wait(max(end - began, 1)) == 0 else "failed"
            except FileNotFoundError as error:
                status = "missing"
                stream.write(str(error))
            except subprocess.TimeoutExpired:
                status = "timed out"
                os.killpg(process.pid, signal.SIGINT)  # pytest then prints what it has
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(3)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        seconds = round(self.elapsed() - began, 1)
        print(f"{name}: {status} in {seconds} s", flush=True)
        text = log.read_text(errors="replace")[-200_000:]
        return {"name": name, "status": status, "seconds": seconds, "command": command, "log": text}

    def record(self, *stages: Stage) -> None:
        self.report["stages"] += stages
        self.report["seconds"] = round(self.elapsed(), 1)
        self.output.write_text(json.dumps(self.report, indent=1) + "\n")

    def build(self) -> None:
        """Into a copy of the package, so that no installation is disturbed."""
        package, objects = self.work / "fastheads", self.work / "objects"
        shutil.rmtree(package, ignore_errors=True)
        shutil.copytree(ROOT / "fastheads", package, ignore=shutil.ignore_patterns("*.so"))
        capability = torch.cuda.get_device_capability() if HAS_GPU else (8, 0)
        configure = [
            *("cmake", "-G", "Ninja", "-S", str(ROOT), "-B", str(objects)),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DFASTHEADS_CUDA={1 if HAS_GPU else 'auto'}",
            "-DTORCH_CUDA_ARCH_LIST={}.{}".format(*capability),
        ]
        self.record(self.stage("configure", configure, BUILD_END))
        self.record(self.stage("build", ["ninja", "-C", str(objects), "-k", "0"], BUILD_END))
        self.record(self.stage("info", [*FASTHEADS, "info"], BUILD_END + 20))

    def test(self) -> None:
        """Side by side, with untimed benchmark runs that fill the compilers' caches."""
        tests = ROOT / "tests"
        on_gpu = "on_cuda or test_gpu.py or (test_library.py and cuda)"
        workers = str(min(10, max(1, (os.cpu_count() or 1) - 5)))
        chosen = ["-n", workers, "-k", on_gpu] if HAS_GPU else ["-k", "test_matches and float32"]
        kernel_tests = [
            str(tests / f"test_{name}.py") for name in ("deform", "roi", "gated_pointwise")
        ]
        others = [
            str(tests / f"test_{name}.py") for name in ("gpu", "every_op", "library", "large")
        ]
        small = "(cuda-on or triton-on) and (test_matches and not bfloat16 or test_awkward)"
        jobs: list[tuple[str, list[str], dict[str, str]]] = [
            ("tests", [*PYTEST, *chosen, *others, *kernel_tests], {"OMP_NUM_THREADS": "1"})
        ]
        for tool in ("memcheck", "racecheck"):
            selection = small if tool == "memcheck" else "cuda-on and test_matches and float32"
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            # With a caching allocator, a stray access would land in memory that torch owns.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            jobs.append((tool, [*command, *PYTEST, "-k", selection, *kernel_tests], uncached))
        for dtype in ("float16", "bfloat16", "float32") if HAS_GPU else ():
            jobs.append((f"warm {dtype}", [*FASTHEADS, "bench", "--dtype", dtype], {}))
        with ThreadPoolExecutor(len(jobs)) as pool:
            self.record(
                *pool.map(lambda job: self.stage(job[0], job[1], TESTS_END, **job[2]), jobs)
            )

    def benchmark(self) -> None:
        runs = [("float16", False), ("float16", True), ("float32", False)]
        runs += [("bfloat16", False), ("bfloat16", True)]
        rehearsal = ["--size", "tiny", "--quick", "--skip", "torch.compile", "ONNX", "OpenVINO"]
        for index, (dtype, graph) in enumerate(runs):
            if graph and not HAS_GPU:
                continue
            name, results = f"bench {dtype}{' graph' * graph}", self.work / "results.json"
            results.unlink(missing_ok=True)
            command = [*FASTHEADS, "bench", "--dtype", dtype, "--json", str(results)]
            command += ["--graph"] * graph + rehearsal * (not HAS_GPU)
            # A run may take somewhat more than an even share of the time that is left.
            share = min(1, 1.3 / (len(runs) - index))
            stage = self.stage(
                name, command, self.elapsed() + (BENCHMARKS_END - self.elapsed()) * share
            )
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                self.report["benchmarks"].append(json.loads(results.read_text()))
            self.record(stage)

    def tune(self) -> None:
        stage = self.stage(
            "tune", [sys.executable, str(ROOT / "bench/gpu_tune.py")], BENCHMARKS_END
        )
        print(stage["log"])
        self.record(stage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    parser.add_argument(
        "--tune", action="store_true", help="build, then sweep launch configurations"
    )
    options = parser.parse_args()
    work = ROOT / "build" / f"gpu-check-{sys.implementation.cache_tag}"
    work.mkdir(parents=True, exist_ok=True)
    if not HAS_GPU:
        print("No GPU: rehearsing on the CPU.")
    check = Check(work, options.json.resolve())
    check.build()
    if options.tune:
        check.tune()
    else:
        check.test()
        check.benchmark()
    excused = ("warm",) if HAS_GPU else ("memcheck", "racecheck")
    failed = [
        stage["name"]
        for stage in check.report["stages"]
        if stage["status"] != "passed" and not stage["name"].startswith(excused)
    ]
    print(f"Wrote {options.json}.")
    sys.exit(f"Did not pass: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
