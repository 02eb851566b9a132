"""Calls the ops with random shapes, strides, dtypes and hostile values.

python tests/fuzzer.py CALLS [SEED]    # on each instruction set and the CUDA emulator, under ASan and UBSan
"""

import faulthandler
import math
import random
import subprocess
import sys
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import cases
import native_builds
from comparison import CONSTANTS, DTYPES
from fastheads import ops
from fastheads.ops.library import OPERATORS

HOSTILE = [math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**30 - 64, 1e9]
HOSTILE += [65536, -1e5, -1, -0.0, 1e-42, -1e-9, 1e300]
HUGE = 1 << 28
HANG_SECONDS = 120
CUDA_OPS = [name for name in cases.OPS if "cuda" in OPERATORS[name].family.backends]


class Outcome(NamedTuple):
    results: list
    is_ordinary: bool


def draw_options(name, rng):
    pick, large = rng.choice, rng.random() < 0.02  # large enough for several threads and chunks

    def count(most, rarely=None):
        return rarely if rarely is not None and rng.random() < 0.04 else rng.randint(1, most)

    def channels():
        return count(160) if large else pick([count(4), count(20), count(20), count(70)])

    if name in ("deform_conv2d", "taconv2d"):
        groups, offset_groups = pick([(1, 1), (1, 1), (count(5), count(3))])
        unit, axes = math.lcm(groups, offset_groups), []
        for _ in range(2):
            side, kernel = count(24 if large else 7), pick([1, 3, count(4), count(7)])
            stride, dilation, padding = pick([1, 1, count(4, HUGE)]), count(3), count(3) - 1
            if rng.random() < 0.03:
                stride, dilation, padding = HUGE // count(3), HUGE // count(9, 1) // kernel, HUGE
            padding = max(padding, -((side - 1 - dilation * (kernel - 1)) // 2))
            axes.append((side, kernel, stride, dilation, padding))
        keys = "size", "kernel", "stride", "dilation", "padding"
        return dict(zip(keys, zip(*axes, strict=True), strict=True)) | {
            "batch": count(3, 0),
            "channels": -(-channels() // unit) * unit,
            "outs": groups * -(-channels() // groups) * (rng.random() > 0.01),
            "groups": groups,
            "offset_groups": offset_groups,
            "mask": pick([True, False]),
            "bias": pick([True, False]),
            "spread": pick([0, 1, 5, 1000]),
        }
    if name in ("afe", "ccr"):
        options = {"rows": count(300 if large else 20, 0), "width": count(pick([20, 70, 300]), 0)}
        options |= {"units": count(pick([5, 20]), 256), "taps": pick([0, 1, 3, 9])}
        if name == "ccr":
            options["counts"] = pick([None, [count(options["rows"] + 1) - 1 for _ in range(3)]])
        return options | {"bias": pick([True, False])}
    options = {
        "batch": count(3),
        "channels": channels(),
        "count": count(150 if large else 6, 0),
        "output_size": pick([7, (count(4), count(4)), (count(9, 40), count(9, 40))]),
        "sampling_ratio": pick([0, 0, -1, 1, 2, count(12, 1024)]),
        "aligned": pick([True, False]),
    }
    if name == "roi_align":
        scale = pick([0.5] * 6 + [1e-30, 1e-3, 1e4, 1e30])
        return options | {"size": (count(20), count(pick([7, 40]))), "spatial_scale": scale}
    strides = [pick([16, 32, 50, 128, 999]) for _ in range(count(4, 8))]
    options |= {"image": (count(300), count(500)), "strides": strides, "gate": pick([True, False])}
    if rng.random() < 0.3:
        options["levels"] = torch.randint(len(strides), (options["count"],))
    if name == "roi_align_sr":
        kernel, stride = pick([(5, 2), (count(7), count(5, HUGE))])
        options |= {"outs": channels() * (rng.random() > 0.01), "bias": pick([True, False])}
        options |= {"kernel": kernel, "stride": stride, "padding": kernel // 2 + count(3, 70) - 1}
    return options


def poison(tensor, rng):
    if tensor.numel() and rng.random() < 0.5:
        values = HOSTILE if tensor.is_floating_point() else [-1, 8, 2**31, -(2**62)]
        for _ in range(rng.randint(1, 4)):
            value = torch.tensor(rng.choice(values), dtype=torch.float64)
            tensor.view(-1)[rng.randrange(tensor.numel())] = value
    return tensor


def misshape(tensor, rng):
    if rng.random() < 0.8:
        return tensor
    sizes = list(tensor.shape)
    sizes[rng.randrange(len(sizes))] = rng.randint(0, 9)
    return tensor.new_zeros(sizes)


def lay_out(tensor, rng):
    if tensor.is_floating_point() and tensor.numel() and rng.random() < 0.05:
        return tensor.narrow(0, 0, 1).expand(tensor.shape)
    return cases.restride(tensor, rng) if rng.random() < 0.6 else tensor


def call(seed, names=cases.OPS, device="cpu"):
    """One call and its backward pass. Returns None if the op refused the arguments."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(rng.choice([1, 1, 2, 3]))
    name, dtype = rng.choice(names), rng.choice([torch.float32] * 3 + DTYPES)
    spoil = rng.choice([None] * 4 + [poison] * 5 + [misshape])

    def prepare(key, tensor):
        if tensor.is_floating_point() and (key not in CONSTANTS or rng.random() < 0.2):
            tensor = tensor.to(dtype)
        tensor = lay_out((spoil(tensor, rng) if spoil else tensor).to(device), rng)
        return tensor.requires_grad_(key not in CONSTANTS and rng.random() < 0.7)

    arguments = {
        key: tree_map_only(torch.Tensor, lambda tensor, key=key: prepare(key, tensor), value)
        for key, value in cases.of(name, **draw_options(name, rng)).items()
    }
    try:
        results = tree_leaves(getattr(ops, name)(**arguments))
    except RuntimeError:
        if spoil is None:
            raise
        return None
    leaves = [value for value in tree_leaves(arguments) if getattr(value, "requires_grad", False)]
    if leaves:
        incoming = [torch.randn(result.shape).to(result) / 64 for result in results]
        incoming = [lay_out(poison(g, rng) if spoil is poison else g, rng) for g in incoming]
        results += torch.autograd.grad(results, leaves, incoming)
    # Deterministic mode fills new memory with NaN, so this finds what was left unwritten.
    assert spoil or not any(result.isnan().any() for result in results)
    return Outcome(results, spoil is None)


def run(seeds, call):
    """Returns how many calls were accepted."""
    threads, accepted = torch.get_num_threads(), 0
    try:
        for seed in seeds:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            try:
                accepted += call(seed) is not None
            except Exception as error:
                error.add_note(f"in fuzzer.call({seed})")
                raise
    finally:
        faulthandler.cancel_dump_traceback_later()
        torch.set_num_threads(threads)
    return accepted


if __name__ == "__main__":
    for module in ("_cpu", "_emulated_cuda"):
        native_builds.build(module, sanitized=True)
    calls, seed = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else random.randrange(10**9)
    print(f"seeds from {seed}", flush=True)
    environment = native_builds.sanitized_environment() | {
        "FASTHEADS_TEST_FUZZ": f"{seed} {seed + calls}",
        "OMP_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "passive",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-k",
        "cpu-avx or cpu-baseline or cuda-emulated",
    ]
    sys.exit(
        subprocess.call([*command, native_builds.ROOT / "tests/test_fuzz.py"], env=environment)
    )
