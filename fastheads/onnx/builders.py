"""Adapts a translation to each of torch's two ONNX exporters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastheads.onnx.translations import Value

Translation = Callable[..., Any]


def _static(size: Any) -> int:
    if not isinstance(size, int):
        raise RuntimeError("ONNX export needs the channel counts and kernel sizes to be static")
    return size


def _without_trailing_none(inputs: Sequence[Value | None]) -> Sequence[Value | None]:
    return _without_trailing_none(inputs[:-1]) if inputs and inputs[-1] is None else inputs


class _DynamoBuilder:
    def __init__(self, opset: int) -> None:
        import onnxscript

        self.opset = getattr(onnxscript, f"opset{opset}")

    def __call__(self, operator: str, *inputs: Value | None, **attributes: Any) -> Value:
        return getattr(self.opset, operator)(*inputs, **attributes)

    def ints(self, values: int | Sequence[int]) -> Value:
        if isinstance(values, int):
            return self("Constant", value_int=values)
        return self("Constant", value_ints=list(values))

    def number(self, value: float, like: Value) -> Value:
        return self("CastLike", self("Constant", value_float=float(value)), like)

    def size(self, value: Value, dim: int) -> int:
        return _static(value.shape[dim])

    def top_k(self, rows: Value, count: Value) -> tuple[Value, Value]:
        return self("TopK", rows, count)


def for_dynamo(translation: Translation, opset: int) -> Translation:
    return lambda *args: translation(_DynamoBuilder(opset), *args[:-1])


class _TorchScriptBuilder:
    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def __call__(self, operator: str, *inputs: Value | None, **attributes: Any) -> Value:
        suffixes = {str: "s", float: "f"}
        typed = {
            f"{name}_{suffixes.get(type(value), 'i')}": value for name, value in attributes.items()
        }
        operands = [
            self._absent() if value is None else value for value in _without_trailing_none(inputs)
        ]
        return self.graph.op(operator, *operands, **typed)

    def _absent(self) -> Value:
        value = self.graph.op("prim::Constant")
        value.setType(torch._C.OptionalType.ofTensor())
        return value

    def ints(self, values: int | Sequence[int]) -> Value:
        return self.graph.op("Constant", value_t=torch.tensor(values))

    def number(self, value: float, like: Value) -> Value:
        return self("CastLike", self.graph.op("Constant", value_t=torch.tensor(float(value))), like)

    def size(self, value: Value, dim: int) -> int:
        sizes = value.type().varyingSizes()
        return _static(sizes and sizes[dim])

    def top_k(self, rows: Value, count: Value) -> tuple[Value, Value]:
        return self.graph.op("TopK", rows, count, outputs=2)


def for_torchscript(translation: Translation, types: Sequence[str]) -> Translation:
    from torch.onnx import symbolic_helper

    descriptors: dict[str, Any] = {
        "int": "i",
        "int?": "i",
        "float": "f",
        "bool": "b",
        "int[]": "is",
        "float[]": "fs",
    }

    def parse(value: Value, kind: str) -> Any:
        if value.node().mustBeNone():
            return None
        if kind == "Tensor[]":
            return list(value.node().inputs())
        return symbolic_helper._parse_arg(value, descriptors.get(kind, "v"))

    def symbolic(graph: Any, *args: Value) -> Any:
        return translation(_TorchScriptBuilder(graph), *map(parse, args, types))

    return symbolic
