"""ONNX Runtime and OpenVINO as peers. Both run the same ONNX graph, with its weights as constants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastheads.bench.workload import Contender, Runner, Settings, installed


class Graph:
    """Builds an ONNX model. Values are known by the names that these methods return."""

    def __init__(self) -> None:
        self.feeds: dict[str, np.ndarray] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.nodes: list[Any] = []

    def input(self, tensor: Tensor) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = tensor.contiguous().numpy()
        return name

    def constant(self, values: Tensor | Sequence[int]) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(values)
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        from onnx import helper

        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def serialize(self, outputs: Sequence[str]) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        graph = helper.make_graph(
            self.nodes,
            "benchmark",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(feed.dtype), feed.shape
                )
                for name, feed in self.feeds.items()
            ],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items()],
        )
        opsets = [helper.make_opsetid("", 19)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


Build = Callable[[Graph], Sequence[str]]


def contenders(
    build: Build, settings: Settings, has_maps: bool = True, openvino: bool = True
) -> list[Contender]:
    """They take float32. Beside bfloat16, OpenVINO may also compute in that."""
    if settings.on_gpu or settings.dtype == torch.float16 or not installed("onnx"):
        return []
    variants: dict[str, dict[str, Callable[[bool], Runner]]] = {}
    if installed("onnxruntime"):
        variants["ONNX Runtime"] = {
            "NCHW" if has_maps else "": functools.partial(_onnx_runtime, build)
        }
    if openvino and installed("openvino"):
        precisions = (
            {"": "f32"} if settings.dtype == torch.float32 else {", f32": "f32", ", bf16": "bf16"}
        )
        variants["OpenVINO"] = {
            (layout + suffix).lstrip(", "): functools.partial(
                _openvino, build, layout == "channels-last", precision
            )
            for layout in (("NCHW", "channels-last") if has_maps else ("",))
            for suffix, precision in precisions.items()
        }
    return [
        Contender(name, "peer", prepared, has_backward=False, uses_torch_memory=False)
        for name, prepared in variants.items()
    ]


def _onnx_runtime(build: Build, backward: bool) -> Runner:
    import onnxruntime

    graph = Graph()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a run, as they do by default, and stop when the run ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        graph.serialize(build(graph)), options, ["CPUExecutionProvider"]
    )
    return lambda: [torch.from_numpy(output) for output in session.run(None, graph.feeds)]


@functools.cache
def _openvino_core() -> Any:
    """Kept for good: once OpenVINO's CPU plugin is unloaded, the next signal crashes the process."""
    import openvino

    return openvino.Core()


def _openvino(build: Build, channels_last: bool, precision: str, backward: bool) -> Runner:
    import openvino

    graph, core = Graph(), _openvino_core()
    steps = openvino.preprocess.PrePostProcessor(core.read_model(graph.serialize(build(graph))))
    feeds = dict(graph.feeds)
    for name, feed in graph.feeds.items():
        if channels_last and feed.ndim == 4 and feed.shape[1] >= 32:
            steps.input(name).tensor().set_layout(openvino.Layout("NHWC"))
            steps.input(name).model().set_layout(openvino.Layout("NCHW"))
            feeds[name] = np.ascontiguousarray(feed.transpose(0, 2, 3, 1))
    properties = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread for the other libraries too
    }
    model = core.compile_model(steps.build(), "CPU", properties)
    request = model.create_infer_request()

    def run() -> Sequence[Tensor]:
        outputs = [np.empty(tuple(port.shape), np.float32) for port in model.outputs]
        for port, output in zip(model.outputs, outputs, strict=True):
            request.set_tensor(port, openvino.Tensor(output, shared_memory=True))
        request.infer(feeds, share_inputs=True, share_outputs=True)
        return [torch.from_numpy(output) for output in outputs]

    return run
