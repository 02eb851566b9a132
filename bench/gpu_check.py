"""`make gpu-check`: builds, tests, sanitizes and benchmarks on the present GPU, into one JSON file.

It installs nothing and needs no network. Every stage has a deadline, and runs whatever became of the
ones before it. Each op is timed in a process of its own: all warm up side by side, and then take
turns, with the headline rows first. With no GPU it rehearses, on small inputs on the CPU.
"""

import argparse
import contextlib
import json
import os
import select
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
BUILD_END, TESTS_END, BENCHMARKS_END = (90, 240, 570) if HAS_GPU else (600, 900, 1200)
RUN_SECONDS = 25 if HAS_GPU else 120  # for one op in one dtype
OPS = [
    "taconv2d",
    "deform_conv2d",
    "pyramid_roi_align",
    "roi_align_sr",
    "roi_align",
    "afe",
    "ccr",
    "nms",
]

Stage = dict[str, Any]


class Worker:
    """A process of gpu_worker.py. One that misses a deadline is killed, and started again."""

    def __init__(self, name: str, work: Path, environment: dict[str, str]) -> None:
        self.log, self.results = work / f"{name}.log", work / f"{name}.json"
        self.work, self.environment = work, environment
        self.process: subprocess.Popen[str] | None = None

    def run(self, arguments: list[str], seconds: float) -> tuple[str, str]:
        """Its status, and what it logged."""
        self.results.unlink(missing_ok=True)
        self.log.write_text("")
        if self.process is None:
            with self.log.open("a") as log:
                self.process = subprocess.Popen(
                    [sys.executable, str(ROOT / "bench/gpu_worker.py")],
                    cwd=self.work,
                    env=self.environment,
                    text=True,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
        assert self.process.stdin and self.process.stdout
        print(
            json.dumps([*arguments, "--json", str(self.results)]),
            file=self.process.stdin,
            flush=True,
        )
        answered = select.select([self.process.stdout], [], [], max(seconds, 0))[0]
        status = (self.process.stdout.readline().strip() or "crashed") if answered else "timed out"
        if status != "passed":  # a CUDA error outlasts the command that met it
            self.stop()
        return status, self.log.read_text(errors="replace")[-20_000:]

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None


def benchmark_runs(also: list[str]) -> list[tuple[str, list[str], int]]:
    """Each run's worker, arguments and seconds, the most wanted first."""
    base = ["bench", *also]
    if not HAS_GPU:
        base += ["--size", "tiny", "--quick", "--skip", "torch.compile", "ONNX", "OpenVINO"]
        sweep = ["bench", "--sweep", "--size", "tiny", "--seed", "1", "--cases", "3"]
        return [(op, [*base, "--ops", op], RUN_SECONDS) for op in OPS[:2]] + [
            (OPS[0], sweep, RUN_SECONDS)
        ]

    def each(ops: list[str], *options: str) -> list[tuple[str, list[str], int]]:
        return [(op, [*base, "--ops", op, *options], RUN_SECONDS) for op in ops]

    headline = "--size", "headline"
    return [
        *each(OPS, *headline),
        *each(OPS[:5], *headline, "--dtype", "float32"),
        *each(OPS[::-1], *headline, "--graph"),
        ("sweep", ["bench", "--sweep", "--seed", "2027", "--cases", "80"], 70),
        ("detectors", ["bench", "--suite", "detectors", "--dtype", "bfloat16"], 600),
        *each(OPS[:7], "--dtype", "bfloat16"),
    ]


class Check:
    def __init__(self, work: Path, output: Path, also: list[str], extra_seconds: int) -> None:
        self.work, self.output, self.end = work, output, BENCHMARKS_END + extra_seconds
        self.start = time.monotonic()
        self.report: dict[str, Any] = {
            "rehearsal": not HAS_GPU,
            "stages": [],
            "benchmarks": [],
            "sweeps": [],
        }
        self.environment = os.environ | {
            "PYTHONPATH": str(work),
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic mode
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self.runs = benchmark_runs(also)
        self.workers = {name: Worker(name, work, self.environment) for name, _, _ in self.runs}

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
            f"-DCMAKE_BUILD_TYPE={'Release' if HAS_GPU else ''}",  # a rehearsal's times mean nothing
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DFASTHEADS_CUDA={int(HAS_GPU)}",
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
            str(tests / f"test_{name}.py")
            for name in ("deform", "roi", "gated_pointwise", "cuda_kernels", "suppression")
        ]
        others = [
            str(tests / f"test_{name}.py")
            for name in ("gpu", "every_op", "library", "large", "fuzz")
        ]
        small = "(cuda-on or triton-on) and (test_matches and not bfloat16 or test_awkward)"
        jobs: list[tuple[str, list[str], dict[str, str]]] = [
            ("tests", [*PYTEST, *chosen, *others, *kernel_tests], {"OMP_NUM_THREADS": "1"})
        ]
        for tool in ("memcheck", "racecheck"):
            selection = (
                small if tool == "memcheck" else "cuda-on and (test_matches and float32 or crowded)"
            )
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            # With a caching allocator, a stray access would land in memory that torch owns.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            jobs.append((tool, [*command, *PYTEST, "-k", selection, *kernel_tests], uncached))
        first_runs = {name: arguments for name, arguments, _ in reversed(self.runs) if name in OPS}
        with ThreadPoolExecutor(len(jobs) + len(first_runs)) as pool:
            for name, arguments in first_runs.items():
                pool.submit(self.workers[name].run, arguments, TESTS_END - self.elapsed())
            self.record(
                *pool.map(lambda job: self.stage(job[0], job[1], TESTS_END, **job[2]), jobs)
            )

    def benchmark(self) -> None:
        for name, arguments, seconds in self.runs:
            worker, began = self.workers[name], self.elapsed()
            status, log = "skipped", "No time was left."
            if began < self.end:
                status, log = worker.run(arguments, min(seconds, self.end - began))
                # Results are written case by case, so a run that was cut short still has some.
                with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                    results = json.loads(worker.results.read_text())
                    self.report["sweeps" if "--sweep" in arguments else "benchmarks"].append(
                        results
                    )
            title, taken = " ".join(arguments), round(self.elapsed() - began, 1)
            print(f"{title}: {status} in {taken} s", flush=True)
            self.record({"name": title, "status": status, "seconds": taken, "log": log})
        for worker in self.workers.values():
            worker.stop()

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
    parser.add_argument("--deformops", action="store_true", help="also time that peer")
    parser.add_argument(
        "--extra-seconds", type=int, default=0, help="more time, as compiling the detectors needs"
    )
    options = parser.parse_args()
    work = ROOT / "build" / f"gpu-check-{sys.implementation.cache_tag}"
    work.mkdir(parents=True, exist_ok=True)
    if not HAS_GPU:
        print("No GPU: rehearsing on the CPU.")
    check = Check(
        work, options.json.resolve(), ["--deformops"] * options.deformops, options.extra_seconds
    )
    check.build()
    if options.tune:
        check.tune()
    else:
        check.test()
        check.benchmark()
    excused = () if HAS_GPU else ("memcheck", "racecheck")
    failed = [
        stage["name"]
        for stage in check.report["stages"]
        if stage["status"] not in ("passed", "skipped") and not stage["name"].startswith(excused)
    ]
    print(f"Wrote {options.json}.")
    sys.exit(f"Did not pass: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
