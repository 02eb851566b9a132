"""Timing a runner, and finding its peak memory."""

import ctypes
import gc
import itertools
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fastheads.bench.workload import Runner

BURST_SECONDS = 0.1


def settle() -> None:
    """Waits until the last library's threads have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def seconds(runner: Runner, device: torch.device, calls: int = 1) -> float:
    """Per call. Results are allocated and freed inside the time."""
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        runner()
    wait()
    return (time.perf_counter() - start) / calls


def burst(
    runner: Runner, device: torch.device, estimate: float, length: float = BURST_SECONDS
) -> float:
    """The time of one call, from as many as fit in `length` seconds."""
    calls = min(max(1, int(length / estimate)), 2000)
    if device.type == "cuda":
        return seconds(runner, device, calls)
    settle()
    return statistics.median(seconds(runner, device) for _ in range(calls))


def captured(runner: Runner) -> Runner:
    """The runner as a replay of a CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            runner()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = runner()

    def replay(keep_inputs_alive: Runner = runner) -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def torch_workspace(runner: Runner, device: torch.device) -> int:
    """The peak bytes held from torch's allocator, less the results."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        results = runner()
        peak = torch.cuda.max_memory_allocated(device) - before
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            results = runner()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        peak = max(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return max(0, peak - sum(result.nbytes for result in results))


def resident_workspace(prepare: Callable[[], Runner]) -> int | None:
    """For a library with its own allocator: how far its first call grows the resident set."""
    if sys.platform != "linux":
        return None
    runner = prepare()
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (OSError, AttributeError):
        return None
    before = _high_water_mark()
    results = runner()
    return max(0, _high_water_mark() - before - sum(result.nbytes for result in results))


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
