"""Shapes that reach each CUDA kernel and each way of cutting up the work, and what a pass costs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import cases
import targets
from comparison import assert_same, check_against_oracle, convert, evaluate, with_leaves
from fastheads import ops
from fastheads.backends import cuda

emulated_only = pytest.mark.skipif(targets.HAS_GPU, reason="reads the emulator's controls")

SHAPES = {
    "offset groups within a block": ("deform_conv2d", {"channels": 120, "offset_groups": 5}),
    "a group for each lane": ("deform_conv2d", {"channels": 33, "offset_groups": 33, "kernel": 5}),
    "several blocks of channels": ("deform_conv2d", {"channels": 328, "size": (3, 5)}),
    "weight groups in vectors": ("taconv2d", {"channels": 48, "outs": 6, "groups": 3}),
    "taps in shares": ("deform_conv2d", {"channels": 8, "kernel": (7, 9), "padding": 3}),
    "projected 5x5 of one channel": ("taconv2d", {"channels": 32, "outs": 1, "kernel": 5}),
    "projected in vectors": ("taconv2d", {"channels": 32, "outs": 328, "size": (3, 5)}),
    "long rows of lists": ("taconv2d", {"channels": 32, "outs": 8, "size": (2, 70), "batch": 1}),
    "a warp for each row": ("pyramid_roi_align", {"channels": 136, "count": 50}),
    "patches of bins": ("pyramid_roi_align", {"channels": 128, "output_size": (15, 9)}),
    "a long row of bins": ("pyramid_roi_align", {"channels": 8, "output_size": (2, 70)}),
    "one bin": ("roi_align", {"channels": 264, "output_size": 1}),
    "one bin of one channel": ("roi_align", {"channels": 1, "output_size": 1, "count": 1500}),
    "too wide to plan": ("roi_align", {"channels": 8, "size": (2, 4000), "batch": 1}),
    "few RoIs, read in place": ("roi_align", {"channels": 16, "size": (40, 40), "count": 1}),
    "many images": ("pyramid_roi_align", {"batch": 300, "image": (64, 64), "strides": (32,)}),
    "SR in vectors": ("roi_align_sr", {"channels": 128, "outs": 8, "count": 20}),
}
every_shape = pytest.mark.parametrize(("name", "options"), SHAPES.values(), ids=SHAPES)


def channels_last(arguments):
    def convert_maps(maps):
        return maps.contiguous(memory_format=torch.channels_last)

    key = "input" if "input" in arguments else "features"
    return arguments | {key: tree_map_only(torch.Tensor, convert_maps, arguments[key])}


def crowded(channels):
    """Most RoIs are nearly one small box, and the images are in no order."""
    arguments = cases.pyramid_roi_align(channels=channels, count=330, image=(300, 260))
    arguments["rois"][30:, 1:] = torch.tensor([100, 120, 150, 180]) + 8 * torch.rand(300, 4)
    return arguments


@every_shape
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float16, dict), (torch.float64, channels_last)], ids=["f16", "f64"]
)
def test_each_mapping_of_threads(cuda_target, name, options, dtype, layout):
    arguments = convert(cases.of(name, **options), dtype, boxes_too=dtype == torch.float64)
    check_against_oracle(name, layout(arguments), cuda_target)


@pytest.mark.parametrize("channels", [3, 24, 72])
def test_crowded_tiles(cuda_target, channels):
    check_against_oracle("pyramid_roi_align", crowded(channels), cuda_target)


@pytest.mark.parametrize("limit", [1, 30_000, 150_000], ids=["positions", "rows", "images"])
@pytest.mark.parametrize("layout", [dict, channels_last], ids=["nchw", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", cases.OPS[:5])
def test_work_in_pieces(cuda_target, name, dtype, layout, limit, monkeypatch):
    monkeypatch.setattr(cuda, "SCRATCH_BYTES", limit)
    options = {"batch": 3, "size": (5, 4), "outs": 16} if "conv" in name else {"count": 9}
    check_against_oracle(name, layout(cases.of(name, channels=32, **options)), cuda_target, dtype)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deform_conv2d", {"batch": 9, "size": (12, 12)}),
        ("deform_conv2d", {"batch": 1, "size": (36, 36)}),
        ("taconv2d", {"batch": 9, "size": (12, 12), "outs": 32}),
        ("roi_align_sr", {"count": 300, "outs": 32}),
        ("pyramid_roi_align", {"count": 300}),
    ],
)
def test_scratch_stays_within_the_limit(cuda_target, name, options, monkeypatch):
    monkeypatch.setattr(cuda, "SCRATCH_BYTES", 800_000)
    given = channels_last(
        convert(cases.of(name, channels=32, **options), device=cuda_target.device)
    )
    arguments, leaves = with_leaves(given)
    with Recorder() as recorder:
        outputs = tree_leaves(getattr(ops, name)(**arguments))
        torch.autograd.grad(outputs, list(leaves.values()), list(map(torch.ones_like, outputs)))
    workspaces = [
        result.nbytes for op, result in recorder.results if op == "new_empty" and result.dim() == 1
    ]
    assert 400_000 < max(workspaces) <= 800_000


@emulated_only
@pytest.mark.parametrize("case", [*SHAPES, "crowded"])
def test_the_order_of_blocks_and_threads_changes_no_bit(cuda_target, case):
    name, options = SHAPES.get(case, ("pyramid_roi_align", None))
    arguments, controls = (
        cases.of(name, **options) if options else crowded(72),
        targets.emulator_controls(),
    )
    expected = evaluate(getattr(ops, name), arguments)
    controls.seed = 1
    try:
        assert_same(evaluate(getattr(ops, name), arguments), expected, 0)
    finally:
        controls.seed = 0


class Recorder(TorchDispatchMode):
    """Sees the torch ops inside fastheads' own."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastheads":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = op(*args, **(kwargs or {}))
        self.results.append((op.overloadpacket.__name__, result))
        return result


@emulated_only
@pytest.mark.parametrize(
    ("name", "options", "forward", "backward"),
    [
        ("deform_conv2d", {"outs": 32, "bias": False}, (2, 1), (8, 2)),
        ("taconv2d", {"outs": 32, "bias": False}, (2, 1), (8, 3)),
        ("pyramid_roi_align", {"count": 200, "gate": False}, (1, 0), (3, 0)),
        ("roi_align_sr", {"count": 200, "outs": 32, "bias": False}, (3, 1), (7, 2)),
    ],
)
def test_launches_and_products_of_a_pass(cuda_target, name, options, forward, backward):
    given = channels_last(convert(cases.of(name, channels=32, **options), torch.float16))
    (arguments, leaves), controls = with_leaves(given), targets.emulator_controls()

    def cost(function):
        controls.launches = 0
        with Recorder() as recorder:
            result = function()
        free = {"as_strided", "detach", "empty", "empty_like", "empty_strided", "new_empty"}
        work = [op for op, _ in recorder.results if op not in free]
        assert set(work) <= {"mm", "convolution", "conv2d", "convolution_backward"}
        return result, (controls.launches, len(work))

    outputs, forward_cost = cost(lambda: tree_leaves(getattr(ops, name)(**arguments)))
    incoming = list(map(torch.ones_like, outputs))
    _, backward_cost = cost(lambda: torch.autograd.grad(outputs, list(leaves.values()), incoming))
    assert (forward_cost, backward_cost) == (forward, backward)
