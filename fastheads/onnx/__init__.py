"""Export to ONNX, with the fused ops written as standard operators."""

import functools
import os
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from fastheads.onnx.translations import TRANSLATIONS
from fastheads.ops.direct import translated_to_onnx
from fastheads.ops.library import OPERATORS

LEAST_OPSET = 19  # the first with DeformConv


@translated_to_onnx()
def export(model: torch.nn.Module, args: Any, path: Any, **kwargs: Any) -> Any:
    """`torch.onnx.export`, with its keyword arguments. Both of its exporters work.

    Where torch would fix a size that was asked to be dynamic, this raises and writes nothing.
    """
    if kwargs.get("opset_version") is None:
        kwargs["opset_version"] = 20
    if kwargs["opset_version"] < LEAST_OPSET:
        raise ValueError(f"opset_version must be at least {LEAST_OPSET}, which has DeformConv")
    if not kwargs.get("dynamo", True):
        register_for_torchscript()
        return torch.onnx.export(model, args, path, **kwargs)
    from fastheads.onnx.builders import for_dynamo

    table = {
        getattr(torch.ops.fastheads, name).default: for_dynamo(translation, kwargs["opset_version"])
        for name, translation in TRANSLATIONS.items()
    }
    table |= kwargs.pop("custom_translation_table", None) or {}
    program: Any = torch.onnx.export(model, args, None, custom_translation_table=table, **kwargs)
    if not isinstance(model, torch.export.ExportedProgram):
        _refuse_fixed_sizes(program.exported_program, kwargs.get("dynamic_shapes"))
    if isinstance(path, (str, os.PathLike)):
        program.save(
            path,
            include_initializers=kwargs.get("export_params", True),
            keep_initializers_as_inputs=kwargs.get("keep_initializers_as_inputs", False),
            external_data=kwargs.get("external_data", True),
        )
    elif path is not None:
        path.write(program.model_proto.SerializeToString())
    return program


def _refuse_fixed_sizes(program: torch.export.ExportedProgram, dynamic_shapes: Any) -> None:
    """torch's ONNX exporter answers a model that fixes a named `Dim` by making that size static."""
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for value in inputs for size in getattr(value, "shape", [value])]
    kept = sum(not is_concrete_int(size) for size in sizes if isinstance(size, torch.SymInt))
    if kept < (asked := _count_dynamic(dynamic_shapes)):
        raise RuntimeError(
            f"the export would bake in {asked - kept} of the {asked} sizes that dynamic_shapes "
            "leaves open, since the model's code depends on their values"
        )


def _count_dynamic(shapes: Any) -> int:
    if isinstance(shapes, (dict, list, tuple)):
        return sum(map(_count_dynamic, shapes.values() if isinstance(shapes, dict) else shapes))
    return int(isinstance(shapes, (str, torch.export.Dim)) or shapes == torch.export.Dim.DYNAMIC)


@functools.cache
def register_for_torchscript() -> None:
    """Teaches the ops to `torch.onnx.export(dynamo=False)`, for the rest of the process."""
    from fastheads.onnx.builders import for_torchscript

    for name, translation in TRANSLATIONS.items():
        symbolic = for_torchscript(translation, OPERATORS[name].types)
        torch.onnx.register_custom_op_symbolic(f"fastheads::{name}", symbolic, LEAST_OPSET)
