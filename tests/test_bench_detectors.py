"""`fastheads bench --suite detectors`."""

import json

import torch
from tiny_runs import command

from fastheads.bench import detectors
from fastheads.bench.features import Features
from fastheads.bench.workload import Settings


def test_it_times_predictions_and_steps_beside_torchvision(tmp_path, monkeypatch):
    monkeypatch.delitem(detectors.PEERS, "faster_rcnn_codh")  # its RoI heads take seconds a call
    flags = "--size", "tiny", "--skip", "torch.compile", "--device", "cpu"
    command("bench", "--suite", "detectors", *flags, "--json", tmp_path / "out.json")
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert [case["mode"] for case in cases] == ["forward", "forward + backward"]
    for case in cases:
        assert [row["name"] for row in case["rows"]] == ["fastheads, eager", "torchvision"]


def test_ratios_are_to_the_compiled_detector():
    settings = Settings(torch.device("cpu"), torch.float32, rounds=1, backward=True, tiny=True)
    workloads = list(detectors.workloads(settings, Features()))
    assert {workload.op for workload in workloads} == {"faster_rcnn_codh", "fcos_ffad"}
    assert all(workload.contenders[0].name == "fastheads, compiled" for workload in workloads)
