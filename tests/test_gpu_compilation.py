"""The GPU kernels compile as they should, with no GPU."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cases
import targets
from fastheads import ops
from fastheads.backends.cuda import module as cuda_module

ROOT = Path(__file__).resolve().parents[1]
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
both_architectures = pytest.mark.parametrize("sm", [80, 90])


@both_architectures
@pytest.mark.parametrize("group", ["float16", "bfloat16", "float32", "float64", "candidates"])
def test_triton_kernels(sm, group):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests/triton_compiler.py", str(sm), group]
    kernels = [
        json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()
    ]
    assert len({kernel["kernel"] for kernel in kernels}) == 3 + (group in ("float32", "candidates"))
    for kernel in kernels:
        assert not kernel.get("resized"), f"a new size caused a compile: {kernel}"
        assert kernel["shared_bytes"] <= SHARED_BYTES[sm], kernel
        if kernel["kernel"] == "product":
            assert kernel["tensor_cores"] == ["wgmma" if sm == 90 else "mma.sync"], kernel
        if group not in ("float64", "candidates"):
            # The product's tile was chosen on sm_90. On sm_80 it does not quite fit the registers.
            assert kernel["spilled_bytes"] <= (
                264 if (kernel["kernel"], sm) == ("product", 80) else 0
            ), kernel
            if not kernel["kernel"].endswith("parameter_grads"):
                # CCR's tile is four columns wide.
                widest = 8 if kernel["op"] == "ccr" and group != "float32" else 16
                assert kernel["feature_load_bytes"] == [widest], kernel


@functools.cache
def cuda_kernels(sm):
    module = cuda_module.load().module
    if not module or f"sm_{sm}" not in module.architectures.split():
        pytest.skip(f"needs a CUDA module for sm_{sm}")
    return pytest.importorskip("disassembly").read(module.__file__, sm)


@both_architectures
def test_no_cuda_kernel_spills_or_has_a_floating_point_atomic(sm):
    assert len(cuda_kernels(sm)) > 90
    for name, kernel in cuda_kernels(sm).items():
        assert kernel.stack_bytes == 0, name
        assert kernel.count(r"\b(RED|ATOM)\S*\.(B?F\d|CAS)") == 0, name


# The kernels that were timed on an H100, with a 3x3 kernel or 7x7 bins and nothing else to cover,
# on sm_80 and sm_90 with nvcc 13.0: 16-byte loads in the inner loop and how many are in flight,
# and the loop's instructions in float16 and in float32.
TIMED_LOOPS = {
    "sample_kernel<{}, false>": (12, 6, {80: (378, 221), 90: (377, 221)}),
    "sample_kernel<{}, true>": (12, 8, {80: (358, 214), 90: (360, 217)}),
    "coordinate_kernel<{}, false>": (15, 5, {80: (763, 538), 90: (760, 531)}),
    "coordinate_kernel<{}, true>": (12, 4, {80: (612, 443), 90: (583, 431)}),
    "gather_kernel<{}, false>": (16, 8, {80: (360, 263), 90: (357, 260)}),
    "gather_kernel<{}, true>": (8, 4, {80: (182, 134), 90: (180, 132)}),
    "pool_kernel<{}>": (8, 6, {80: (283, 186), 90: (298, 202)}),
    "unpool_rows_kernel<{}>": (4, 4, {80: (259, 162), 90: (287, 175)}),
}


@both_architectures
@pytest.mark.parametrize("name", TIMED_LOOPS)
def test_generality_costs_the_inner_loops_nothing(sm, name):
    loads, in_flight, instructions = TIMED_LOOPS[name]
    for vector, most in zip(("__half, 8", "float, 4"), instructions[sm], strict=True):
        kernel = cuda_kernels(sm)[name.format(vector.split(",")[0] if "rows" in name else vector)]
        loop = kernel.inner_loop(loads)
        assert len(loop.code) <= most and loop.loads_in_flight() >= in_flight


@pytest.mark.skipif(
    targets.HAS_GPU or not cuda_module.load().module, reason="needs CUDA and no GPU"
)
@pytest.mark.parametrize("name", ["deform_conv2d", "roi_align"])
def test_the_real_module_reaches_the_cuda_runtime(name, monkeypatch):
    real = cuda_module.load()
    with targets.Target("cuda").activate(monkeypatch), torch.no_grad():
        monkeypatch.setattr(cuda_module, "load", lambda: real)
        with pytest.raises(RuntimeError, match="fastheads: CUDA error"):
            getattr(ops, name)(**cases.of(name))
