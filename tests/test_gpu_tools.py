"""Rehearses `make gpu-check`, `make gpu-tune` and the GPU benchmark, as far as a CPU allows."""

import dataclasses
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import targets
from fastheads import cli, ops
from fastheads.backends.triton import launch
from fastheads.bench import measure, suite
from fastheads.bench.features import Features
from fastheads.bench.workload import Contender, Settings, Workload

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
    assert [len(results["cases"]) for results in report["benchmarks"] + report["sweeps"]] == [
        1,
        1,
        3,
    ]
    table = runpy.run_path(str(ROOT / "bench/tables.py"))["gpu_table"](report)
    assert "| `taconv2d` |" in table and "Geometric mean" in table


def test_every_run_on_a_gpu_parses_with_the_headline_rows_first(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    runs, parsed = runpy.run_path(str(ROOT / "bench/gpu_check.py"))["benchmark_runs"]([]), []
    monkeypatch.setattr(cli.COMMANDS["bench"], "run", parsed.append)
    for _, arguments, _ in runs:
        cli.main(arguments)
    assert sorted(options.ops[0] for options in parsed[:8] if options.size == "headline") == sorted(
        ops.__all__
    )
    assert not any(options.deformops for options in parsed)


def test_a_worker_that_misses_its_deadline_costs_only_its_own_run(tmp_path):
    worker = runpy.run_path(str(ROOT / "bench/gpu_check.py"))["Worker"](
        "afe", tmp_path, dict(os.environ)
    )
    arguments = ["bench", "--size", "tiny", "--quick", "--ops", "nms"]
    assert [worker.run(arguments, seconds)[0] for seconds in (0, 300)] == ["timed out", "passed"]
    assert json.loads(worker.results.read_text())["cases"]
    worker.stop()


@pytest.mark.parametrize(
    "name", ["deform_conv2d", "taconv2d", "pyramid_roi_align", "roi_align_sr", "nms"]
)
def test_the_benchmark_runs_the_cuda_kernels(name, monkeypatch):
    targets.emulate_gpu(monkeypatch)
    monkeypatch.setattr(targets.emulator_controls(), "launches", 0)
    (case, *_) = suite.run(suite.op_workloads([name], SETTINGS, Features()), SETTINGS, print)
    assert case["rows"][0]["agrees"] and targets.emulator_controls().launches > 0


def test_a_peer_whose_replay_is_wrong_is_timed_eagerly(monkeypatch):
    def captured(runner):
        results = runner()
        return runner if results[0].requires_grad else lambda: results  # its kernels miss the graph

    def contender(name, role, is_captured):
        return Contender(
            name, role, {"": lambda _: lambda: [torch.ones(3, requires_grad=is_captured)]}
        )

    monkeypatch.setattr(measure, "captured", captured)
    contenders = [
        contender("a", "ours", True),
        contender("b", "peer", True),
        contender("c", "peer", False),
    ]
    workload = Workload("op", "3", contenders[0].variants[""], contenders)
    rows = suite.run_case(workload, False, dataclasses.replace(SETTINGS, graph=True), print)["rows"]
    assert [(row["variant"], row["agrees"]) for row in rows] == [
        ("", True),
        ("", True),
        ("timed eagerly", True),
    ]


def test_gpu_tune(monkeypatch):
    pytest.importorskip("triton")
    targets.emulate_gpu(monkeypatch)
    tune = runpy.run_path(str(ROOT / "bench/gpu_tune.py"))
    assert tune["USES"].keys() == launch.CANDIDATES.keys()
    del tune["USES"]["ccr"]
    assert tune["sweep"](SETTINGS).keys() == {"product", "afe"}
