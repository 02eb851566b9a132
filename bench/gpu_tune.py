"""`make gpu-tune`: times each Triton launch configuration on the benchmark's shapes.

To adopt a winner, move it to the front of its list in fastheads/backends/triton/launch.py.
"""

import dataclasses
import statistics
import sys

import torch

from fastheads.backends.triton import launch
from fastheads.bench import measure, suite
from fastheads.bench.features import Features
from fastheads.bench.workload import Settings, Workload

# The op that exercises each configuration, and the dtype in which it does.
USES = {
    "product": ("taconv2d", torch.float32),
    "afe": ("afe", torch.float16),
    "ccr": ("ccr", torch.float16),
}


def milliseconds(workload: Workload, settings: Settings) -> float:
    assert workload.expected is not None
    (prepare,) = workload.contenders[0].variants.values()
    runner = measure.captured(prepare(True)) if settings.graph else prepare(True)
    error = suite.relative_error(runner(), workload.expected(True)())
    if not error <= suite.TOLERANCES[settings.dtype]:
        raise suite.WrongResult(f"off by {error:.1e}")
    return 1e3 * min(measure.seconds(runner, settings.device) for _ in range(settings.rounds))


def sweep(settings: Settings) -> dict[str, launch.Config]:
    best = {}
    for name, (op, dtype) in USES.items():
        settings = dataclasses.replace(settings, dtype=dtype)
        workloads = list(suite.op_workloads([op], settings, Features()))
        print(f"{name}: ms for {op} on {'; '.join(workload.shape for workload in workloads)}")
        scores = {}
        for config in launch.CANDIDATES[name]:
            launch.chosen[name] = config
            try:
                times = [milliseconds(workload, settings) for workload in workloads]
            except Exception as error:  # a tile that does not fit must not end the sweep
                print(f"  {config}: {type(error).__name__}: {error}", flush=True)
                continue
            scores[config] = statistics.geometric_mean(times)
            print(f"  {config}: {', '.join(f'{time:.3f}' for time in times)}", flush=True)
        if scores:
            best[name] = min(scores, key=scores.__getitem__)
        launch.chosen[name] = launch.CANDIDATES[name][0]
    print("Best:", *(f"  {name}: {config}" for name, config in best.items()), sep="\n")
    return best


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("Tuning needs a GPU.")
    sweep(
        Settings(
            torch.device("cuda", 0),
            torch.float16,
            rounds=20,
            backward=True,
            graph=True,
            headline=True,
        )
    )
