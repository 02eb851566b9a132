"""Times `import fastheads`, and each op's forward and backward pass on ten times the work."""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fastheads import ops
from fastheads.bench import measure
from fastheads.bench.roi import random_rois
from fastheads.bench.workload import Runner, torch_runner

CPU, CHANNELS, STRIDES = torch.device("cpu"), 64, [4, 8, 16, 32]
BURST_SECONDS = 0.4  # several calls of the larger size too, since the first after a pause is cold
IMPORT = (
    "import time, torch; t = time.perf_counter(); import fastheads; print(time.perf_counter() - t)"
)


def deform(op: str, pixels: int = 1, batch: int = 1) -> Runner:
    def maps(channels: int) -> torch.Tensor:
        return torch.randn(batch, channels, 40 * pixels, 64)

    tensors = {"input": maps(CHANNELS), "weight": torch.randn(CHANNELS, CHANNELS, 3, 3)}
    for task in ("_cls", "_reg") if op == "taconv2d" else ("",):
        tensors |= {"offset" + task: 2 * maps(18), "mask" + task: maps(9)}
    return torch_runner(functools.partial(getattr(ops, op), padding=1), tensors, True)


def roi(op: str, pixels: int = 1, batch: int = 1, rois: int = 1) -> Runner:
    """Ten times the batch brings ten times the RoIs too."""
    size = 384 * pixels, 512
    boxes = random_rois(200 * rois * batch, batch, size)
    features = [torch.randn(batch, CHANNELS, size[0] // s, size[1] // s) for s in STRIDES]
    if op == "roi_align":
        pool = functools.partial(ops.roi_align, boxes=boxes, output_size=7, spatial_scale=1 / 16)
        return torch_runner(pool, {"input": features[2]}, True)
    tensors: dict[str, Any] = {"features": features, "gate": torch.rand(batch, CHANNELS)}
    if op == "roi_align_sr":
        tensors["weight"] = torch.randn(CHANNELS, CHANNELS, 5)
    return torch_runner(
        functools.partial(getattr(ops, op), rois=boxes, strides=STRIDES), tensors, True
    )


def pointwise(op: str, rois: int = 1) -> Runner:
    sizes = {"x": [512 * rois, 1024], "w1": [16], "b1": [16], "eca": [3], "w2": [16], "b2": [1]}
    return torch_runner(getattr(ops, op), {k: torch.randn(size) for k, size in sizes.items()}, True)


def growth(make: Callable[..., Runner], axis: str) -> str:
    runners = make(), make(**{axis: 10})
    memory = [
        sum(result.nbytes for result in tree_leaves(run())) + measure.torch_workspace(run, CPU)
        for run in runners
    ]
    rounds = [
        [measure.burst(run, CPU, measure.seconds(run, CPU), BURST_SECONDS) for run in runners]
        for _ in range(7)
    ]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    return f"{axis}: time {large / small:.1f}x, memory {memory[1] / memory[0]:.1f}x"


if __name__ == "__main__":
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"import fastheads, after torch: {1e3 * statistics.median(seconds):.0f} ms")
    torch.manual_seed(0)
    families: list[tuple[Callable[..., Runner], list[str], list[str]]] = [
        (deform, ["deform_conv2d", "taconv2d"], ["pixels", "batch"]),
        (roi, ["roi_align", "pyramid_roi_align", "roi_align_sr"], ["pixels", "batch", "rois"]),
        (pointwise, ["afe", "ccr"], ["rois"]),
    ]
    for family, names, axes in families:
        for name in names:
            make = functools.partial(family, name)
            print(f"{name}: {'; '.join(growth(make, axis) for axis in axes)}", flush=True)
