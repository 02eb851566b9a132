"""Runs workloads: check each contender, pick its fastest variant, then alternate timed rounds."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from fastheads.backends import installation
from fastheads.bench import deform, gated_pointwise, measure, roi, suppression
from fastheads.bench.features import Features
from fastheads.bench.workload import Contender, Runner, Settings, Workload, installed

# Of the relative L2 error. In float32, a GPU may be using TF32.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
CPU_FLOAT32_TOLERANCE = 1e-3
PEER_TOLERANCE = 2e-2  # float32 positions cross cell borders, where offset gradients jump
SLOW_SECONDS = 1.0  # a call this long needs no warm-up, and gets three rounds
PEER_PACKAGES = ["torchvision", "onnxruntime", "openvino", "deformops"]
FAMILIES = (deform, roi, gated_pointwise, suppression)


class WrongResult(AssertionError):
    pass


@dataclass
class Entry:
    contender: Contender
    variant: str
    runner: Runner
    estimate: float
    error: float | None
    times: list[float] = field(default_factory=list)


def op_workloads(ops: Sequence[str], settings: Settings, source: Features) -> Iterator[Workload]:
    for family in FAMILIES:
        for op in family.OPS:
            if op in ops:
                yield from family.workloads(op, settings, source)


def describe(settings: Settings, source: Features) -> dict[str, Any]:
    """Results that have no cases yet."""
    return {
        "installation": installation.describe(),
        "peers": {name: version(name) for name in PEER_PACKAGES if installed(name)},
        "device": settings.device.type,
        "dtype": str(settings.dtype).removeprefix("torch."),
        "graph": settings.graph,
        "features": source.description,
        "cases": [],
    }


def run(
    workloads: Iterable[Workload], settings: Settings, progress: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    for workload in workloads:
        for backward in workload.passes:
            if settings.backward or not backward:
                yield run_case(workload, backward, settings, progress)
        torch.compiler.reset()  # or its limit on recompiles would quietly fall back to eager


def run_case(
    workload: Workload, backward: bool, settings: Settings, progress: Callable[[str], None]
) -> dict[str, Any]:
    mode = "forward + backward" if backward else "forward"
    progress(f"{workload.op} {workload.shape}, {mode}")
    exact = settings.dtype == torch.float32 and not settings.on_gpu
    tolerance = workload.tolerance or (
        CPU_FLOAT32_TOLERANCE if exact else TOLERANCES[settings.dtype]
    )
    expected = []
    if workload.expected:
        expected = [
            result.detach() for result in workload.comparable(workload.expected(backward)())
        ]

    def error_of(results: Sequence[Tensor]) -> float | None:
        return relative_error(workload.comparable(results), expected) if expected else None

    entries, skipped = [], {}
    for contender in filter(lambda c: _takes_part(c, backward, settings), workload.contenders):
        progress(f"  checking {contender.name}")
        tried, reason = [], ""
        for variant in contender.variants:
            try:
                tried.append(_try(contender, variant, backward, error_of, settings))
            except Exception as error:
                if contender.role == "ours":
                    raise
                reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        if not tried:
            skipped[contender.name] = reason
            continue
        entries.append(min(tried, key=lambda entry: entry.estimate))
        if contender.role == "ours" and not (entries[-1].error or 0) <= tolerance:
            raise WrongResult(
                f"{contender.name} is off by {entries[-1].error:.1e} in {workload.op}"
            )
    expected.clear()

    progress(f"  timing {settings.rounds} rounds")
    for round in range(settings.rounds):
        for entry in entries:
            if round < 3 or entry.estimate < SLOW_SECONDS:
                length = measure.BURST_SECONDS / (10 if settings.on_gpu or settings.tiny else 1)
                entry.times.append(
                    measure.burst(entry.runner, settings.device, entry.estimate, length)
                )
    rows = [
        _row(entry, backward, tolerance, settings, workload.expected is not None)
        for entry in entries
    ]
    return {
        "op": workload.op,
        "shape": workload.shape,
        "mode": mode,
        "rows": rows,
        "skipped": skipped,
    }


def _takes_part(contender: Contender, backward: bool, settings: Settings) -> bool:
    skip = tuple(name.lower() for name in settings.skip)
    return (contender.has_backward or not backward) and not (
        contender.role == "peer" and contender.name.lower().startswith(skip)
    )


def _try(
    contender: Contender,
    variant: str,
    backward: bool,
    error_of: Callable[[Sequence[Tensor]], float | None],
    settings: Settings,
) -> Entry:
    runner = contender.variants[variant](backward)
    if settings.graph:
        replay = measure.captured(runner) if contender.capturable else None
        if replay and (contender.role != "peer" or _is_faithful(replay, runner)):
            runner = replay
        else:
            variant = f"{variant}, timed eagerly".lstrip(", ")
    start = time.perf_counter()
    results = runner()
    estimate = time.perf_counter() - start
    error = None if contender.role == "floor" else error_of(results)
    del results
    if (
        estimate < SLOW_SECONDS
        or settings.on_gpu
        or "compile" in contender.name
        or not contender.uses_torch_memory
    ):
        estimate = measure.seconds(runner, settings.device)
        if estimate < SLOW_SECONDS:
            estimate = measure.burst(runner, settings.device, estimate, 0.01)
    return Entry(contender, variant, runner, estimate, error)


def _is_faithful(replay: Runner, runner: Runner) -> bool:
    """Kernels that are launched on another stream miss the graph. A replay is then fast, and wrong."""
    for result in replay():
        result.detach().zero_()
    return (
        relative_error(replay(), [result.detach().float() for result in runner()]) < PEER_TOLERANCE
    )


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst relative L2 error. A runner may cut a result into parts along its first dimension."""
    if len(results) != len(expected):
        results = [torch.cat(list(results))]
    if any(result.shape != right.shape for result, right in zip(results, expected, strict=True)):
        return torch.inf
    errors = [
        (result.detach().float() - right).norm() / right.norm().clamp(min=1e-30)
        for result, right in zip(results, expected, strict=True)
    ]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def _row(
    entry: Entry, backward: bool, tolerance: float, settings: Settings, measure_memory: bool
) -> dict[str, Any]:
    contender = entry.contender
    if settings.graph or not measure_memory:
        memory = None
    elif contender.uses_torch_memory:
        memory = measure.torch_workspace(entry.runner, settings.device)
    else:
        memory = measure.resident_workspace(lambda: contender.variants[entry.variant](backward))
    return {
        "name": contender.name,
        "role": contender.role,
        "variant": entry.variant,
        "ms": round(1e3 * statistics.median(entry.times), 4),
        "workspace_mb": None if memory is None else round(memory / 1e6, 2),
        "error": None if entry.error is None else float(f"{entry.error:.2g}"),
        # None where there is nothing to check it against.
        "agrees": None if entry.error is None else entry.error <= max(tolerance, PEER_TOLERANCE),
    }
