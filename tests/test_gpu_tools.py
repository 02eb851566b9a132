"""Rehearses `make gpu-check`, `make gpu-tune` and the GPU benchmark, as far as a CPU allows."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import targets
from fastheads.backends.triton import launch
from fastheads.bench import suite
from fastheads.bench.features import Features
from fastheads.bench.workload import Settings

ROOT = Path(__file__).resolve().parents[1]
pytestmark = pytest.mark.skipif(targets.HAS_GPU, reason="on a GPU, run the real thing")


class AsOnGpu(Settings):
    on_gpu = True


SETTINGS = AsOnGpu(torch.device("cpu"), torch.float16, 1, True, tiny=True, skip=("torch.compile",))


def test_gpu_check(tmp_path):
    command = [
        "make",
        "-f",
        ROOT / "Makefile",
        "-C",
        ROOT,
        "-n",
        "gpu-check",
        f"PYTHON={sys.executable}",
    ]
    assert "bench/gpu_check.py" in subprocess.check_output(command, text=True)
    result = subprocess.run(
        [sys.executable, ROOT / "bench/gpu_check.py"], cwd=tmp_path, capture_output=True
    )
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    failures = {
        stage["name"]: stage["log"] for stage in report["stages"] if stage["status"] != "passed"
    }
    assert result.returncode == 0, failures
    assert report["rehearsal"] and failures.keys() == {"memcheck", "racecheck"}
    assert [len(results["cases"]) for results in report["benchmarks"]] == [7, 7, 7]
    table = runpy.run_path(str(ROOT / "bench/tables.py"))["gpu_table"](report)
    assert "| `taconv2d` |" in table and "bfloat16" in table


def test_the_benchmark_covers_every_gpu_back_end(monkeypatch):
    pytest.importorskip("triton")
    targets.emulate_gpu(monkeypatch)
    (workload,) = suite.op_workloads(["deform_conv2d"], SETTINGS, Features())
    rows = suite.run_case(workload, True, SETTINGS, print)["rows"]
    assert {"fastheads, cuda", "fastheads, triton", "fastheads, deterministic"} < {
        row["name"] for row in rows
    }


def test_gpu_tune(monkeypatch):
    pytest.importorskip("triton")
    targets.emulate_gpu(monkeypatch)
    tune = runpy.run_path(str(ROOT / "bench/gpu_tune.py"))
    assert tune["USES"].keys() == launch.CANDIDATES.keys()
    for name in set(launch.CANDIDATES) - {"deform_forward", "afe"}:
        del tune["USES"][name]
    assert tune["sweep"](SETTINGS).keys() == {"deform_forward", "afe"}
