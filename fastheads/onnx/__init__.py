"""Export to ONNX, with the fused ops written as standard operators."""

import functools
import os
from typing import Any

import torch

from fastheads.onnx.translations import TRANSLATIONS
from fastheads.ops.direct import translated_to_onnx
from fastheads.ops.library import OPERATORS

LEAST_OPSET = 19  # the first with DeformConv


@translated_to_onnx()
def export(
    model: torch.nn.Module, args: Any, path: str | os.PathLike[str] | None, **kwargs: Any
) -> Any:
    """`torch.onnx.export`, with its keyword arguments. Both of its exporters work."""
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
    return torch.onnx.export(model, args, path, custom_translation_table=table, **kwargs)


@functools.cache
def register_for_torchscript() -> None:
    """Teaches the ops to `torch.onnx.export(dynamo=False)`, for the rest of the process."""
    from fastheads.onnx.builders import for_torchscript

    for name, translation in TRANSLATIONS.items():
        symbolic = for_torchscript(translation, OPERATORS[name].types)
        torch.onnx.register_custom_op_symbolic(f"fastheads::{name}", symbolic, LEAST_OPSET)
