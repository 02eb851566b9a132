import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastheads
import stack


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def model():
    torch.compiler.reset()
    return stack.EveryOp()


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compile_is_one_graph_for_all_sizes(model, backend):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    arguments = stack.inputs()
    close(stack.gradients(model, arguments, compiled), stack.gradients(model, arguments))
    # On a CPU, Inductor fixes the image size in the backward pass of an ordinary convolution.
    sizes = [(20, 24)] * 2 if backend == "inductor" else [(30, 18), (12, 14)]
    with torch.compiler.set_stance("fail_on_recompile"):
        for arguments in map(stack.inputs, sizes, [(0, 13), (30, 2)]):
            close(compiled(*arguments), model(*arguments))
            close(stack.gradients(model, arguments, compiled), stack.gradients(model, arguments))


def test_inductor_takes_any_image_size_for_the_ops_themselves():
    def function(maps, offset, weight, rois):
        convolved = fastheads.ops.deform_conv2d(maps, offset, weight, padding=1)
        return fastheads.ops.pyramid_roi_align([convolved], rois, [16]).square().sum()

    compiled, weight = (
        torch.compile(function, fullgraph=True, dynamic=True),
        torch.randn(6, 8, 3, 3),
    )
    for stance, size in (("default", (20, 24)), ("fail_on_recompile", (31, 17))):
        maps, rois, _ = stack.inputs(size)
        arguments = maps.requires_grad_(), torch.randn(2, 18, *size), weight, rois
        with torch.compiler.set_stance(stance):
            close(*(torch.autograd.grad(f(*arguments), maps) for f in (compiled, function)))


def test_compile_follows_autocast_and_a_forced_back_end(model):
    compiled, arguments = torch.compile(model, fullgraph=True, backend="aot_eager"), stack.inputs()
    with torch.autocast("cpu"):
        assert compiled(*arguments)[0].dtype == torch.bfloat16
        torch.testing.assert_close(compiled(*arguments), model(*arguments), rtol=0.05, atol=0.05)
    compiled(*arguments)
    with fastheads.backend("cuda"), pytest.raises(RuntimeError, match="cuda back end"):
        compiled(*arguments)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_takes_other_sizes(model, strict):
    program = torch.export.export(
        model, stack.inputs(), dynamic_shapes=stack.dynamic_shapes(), strict=strict
    )
    torch.export.save(program, saved := io.BytesIO())
    arguments = stack.inputs((13, 30), (3, 0, 8))
    close(torch.export.load(saved).module()(*arguments), model(*arguments))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_has_standard_operators_and_takes_other_sizes(model, dynamo, tmp_path):
    names = ["maps", "rois", "counts"]
    axes = {
        "maps": {0: "batch", 2: "height", 3: "width"},
        "rois": {0: "rois"},
        "counts": {0: "batch"},
    }
    dynamic = {"dynamic_shapes": stack.dynamic_shapes()} if dynamo else {"dynamic_axes": axes}
    path = tmp_path / "model.onnx"
    fastheads.onnx.export(
        model.eval(), stack.inputs(), path, input_names=names, dynamo=dynamo, **dynamic
    )
    onnx.checker.check_model(path, full_check=True)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert {"DeformConv", "RoiAlign"} < {node.op_type for node in nodes}
    session = onnxruntime.InferenceSession(path)
    for arguments in (
        stack.inputs((13, 30), (3, 0, 8)),
        stack.inputs(counts=(1,)),
        stack.inputs(counts=(0, 0)),
    ):
        outputs = session.run(
            None, {name: value.numpy() for name, value in zip(names, arguments, strict=True)}
        )
        close(tuple(map(torch.from_numpy, outputs)), model(*arguments))


def test_onnx_refuses_an_opset_without_deform_conv(model, tmp_path):
    with pytest.raises(ValueError, match="at least 19"):
        fastheads.onnx.export(model, stack.inputs(), tmp_path / "model.onnx", opset_version=17)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, reentrant):
    maps, *rest = stack.inputs()
    expected = stack.gradients(model, (maps, *rest))
    outputs = checkpoint(model, maps.requires_grad_(), *rest, use_reentrant=reentrant)
    sum(output.square().mean() for output in outputs).backward()
    close(tuple(parameter.grad for parameter in model.parameters()), expected)


def test_deepcopy_and_pickling(model):
    torch.save(model, saved := io.BytesIO())
    saved.seek(0)
    arguments = stack.inputs()
    for twin in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
        close(twin(*arguments), model(*arguments))


DDP_PROGRAM = """
import os, sys, torch, stack
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=int(sys.argv[1]), world_size=2)
torch.manual_seed(0)
model = stack.EveryOp()
batches = [stack.inputs(), stack.inputs(counts=(0, 0))]  # the second rank has no RoIs
losses = lambda module, batch: sum(output.square().sum() for output in module(*batch))
expected = torch.autograd.grad(losses(model, batches[0]) / 2, list(model.parameters()))
parallel = torch.nn.parallel.DistributedDataParallel(model)
for step in range(2):
    model.zero_grad()
    losses(parallel, batches[int(sys.argv[1])]).backward()
torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
torch.distributed.barrier()
os._exit(0)  # gloo's threads can outlive the interpreter, and then abort the process
"""


def test_ddp_with_a_rank_that_has_no_rois(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", DDP_PROGRAM, rank, tmp_path],
            cwd=Path(__file__).parent,
            env=environment,
        )
        for rank in "01"
    ]
    assert [rank.wait(180) for rank in ranks] == [0, 0]
