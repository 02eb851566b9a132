"""What only a real GPU can show: streams, graphs, syncs, races and devices."""

import pytest
import torch

import cases
import fastheads
import oracles
import targets
from comparison import assert_same, check_against_oracle, convert, evaluate
from fastheads import ops
from fastheads.backends.cuda import products
from fastheads.bench.measure import captured

pytestmark = targets.needs_gpu
every_op = pytest.mark.parametrize("name", cases.OPS)
both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)

REALISTIC = {
    "deform_conv2d": {"channels": 256, "outs": 256, "size": (13, 21)},
    "taconv2d": {"channels": 256, "outs": 256, "size": (13, 21)},
    "roi_align": {"channels": 256, "count": 300, "output_size": 7},
    "pyramid_roi_align": {"channels": 256, "count": 300},
    "roi_align_sr": {"channels": 256, "outs": 256, "count": 600},
    "afe": {"rows": 600, "width": 1024, "units": 16},
    "ccr": {"counts": (600, 0, 77), "width": 1024, "units": 16},
}


def on_gpu(name, dtype, device="cuda"):
    arguments = cases.of(name, **REALISTIC[name])
    if name == "ccr":
        arguments["counts"] = torch.tensor(arguments["counts"])
    return convert(arguments, dtype, device)


def run(name, arguments):
    """With a gradient made on the device, and small enough for float16 sums."""
    return evaluate(getattr(ops, name), arguments, gradient=lambda out, _: out.detach().cos() / 256)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_realistic_sizes_on_the_default_path(name, dtype):
    arguments = cases.of(name, **REALISTIC[name])
    if name in ("afe", "ccr"):
        arguments["x"] /= 16  # or the true gradient of w1 is beyond float16
    with targets.fp32_precision(torch.backends.cudnn.conv, "ieee"):
        check_against_oracle(name, arguments, targets.Target("auto", "cuda"), dtype)


@pytest.mark.parametrize("name", ["deform_conv2d", "taconv2d", "roi_align_sr"])
def test_tf32_where_it_is_allowed(name):
    arguments = cases.of(name, **REALISTIC[name])
    with targets.fp32_precision(torch.backends.cuda.matmul, "tf32"):
        actual = evaluate(getattr(ops, name), convert(arguments, device="cuda"))
    assert_same(actual, evaluate(getattr(oracles, name), arguments), 3e-3)


@pytest.mark.parametrize("name", ["deform_conv2d", "taconv2d"])
def test_three_tf32_products_are_as_exact_as_float32(name, monkeypatch):
    monkeypatch.setattr(products, "LEAST_TF32X3_TERMS", 0)
    check_against_oracle(name, cases.of(name, **REALISTIC[name]), targets.Target("auto", "cuda"))


@every_op
@both_paths
def test_results_repeat_bit_for_bit(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # for SR's convolution
    arguments = on_gpu(name, dtype)
    first = run(name, arguments)
    for _ in range(5):
        assert_same(run(name, arguments), first, 0)


@every_op
@both_paths
def test_no_host_sync(name, dtype):
    arguments = on_gpu(name, dtype)
    expected = run(name, arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(name, arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, expected, 2e-3)


@every_op
@both_paths
def test_a_side_stream(name, dtype):
    arguments = on_gpu(name, dtype)
    expected = run(name, arguments)
    late = torch.utils._pytree.tree_map_only(torch.Tensor, torch.zeros_like, arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
        copy_into(late, arguments)
        actual = run(name, late)
    torch.cuda.synchronize()
    assert_same(actual, expected, 2e-3)


def copy_into(targets, sources):
    leaves = torch.utils._pytree.tree_leaves
    for target, source in zip(leaves(targets), leaves(sources), strict=True):
        if torch.is_tensor(target):
            target.copy_(source)


@every_op
@both_paths
def test_a_cuda_graph_replays_on_new_values(name, dtype):
    arguments, later = on_gpu(name, dtype), on_gpu(name, dtype)
    replay = captured(lambda: run(name, arguments))
    copy_into(arguments, later)
    assert_same(replay(), run(name, later), 2e-3)


@every_op
@both_paths
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one(name, dtype):
    arguments = on_gpu(name, dtype, "cuda:0")
    assert_same(run(name, convert(arguments, device="cuda:1")), run(name, arguments), 2e-3)
    assert torch.cuda.current_device() == 0


def test_the_cpu_back_end_refuses_gpu_tensors():
    with fastheads.backend("cpu"), pytest.raises(RuntimeError, match="on cuda"):
        ops.afe(**on_gpu("afe", torch.float32))
