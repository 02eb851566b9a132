"""`fastheads.accelerate`.

A module is swapped by giving it a subclass of its own class that has a front end's `forward`. It
stays the same object, so its parameters, hooks, mode and `isinstance` checks are untouched.
"""

import functools
import importlib
import inspect
import logging
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastheads.ops import direct

logger = logging.getLogger("fastheads")
Model = TypeVar("Model", bound=nn.Module)

# By library, the classes that have a front end of the same name.
SUPPORTED = {
    "torchvision": ("DeformConv2d", "RoIAlign", "MultiScaleRoIAlign"),
    "mmcv": (
        *("DeformConv2d", "DeformConv2dPack"),
        *("ModulatedDeformConv2d", "ModulatedDeformConv2dPack", "RoIAlign"),
    ),
    "mmdet": ("SingleRoIExtractor",),
    "detectron2": ("DeformConv", "ModulatedDeformConv", "ROIAlign", "ROIPooler"),
    "dcn_v2": ("DCN", "DCNv2"),
}
UNSUPPORTED = {
    **dict.fromkeys(("RoIAlignRotated", "ROIAlignRotated", "RiRoIAlignRotated"), "rotated boxes"),
    **dict.fromkeys(("RoIPool", "PSRoIPool"), "max pooling"),
    **dict.fromkeys(
        ("PSRoIAlign", "DeformRoIPool", "PrRoIPool", "DCNv2Pooling"), "another kind of pooling"
    ),
}


def accelerate(model: Model) -> Model:
    """Swaps every module that the fused ops can replace exactly, in place, and returns the model.

    The `fastheads` logger reports each swap at INFO, and each module left alone at WARNING. It
    also warns if nothing in the model is fused. For calls of functions, see `patch_torchvision`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    swapped = 0
    module: Any
    for path, module in model.named_modules():
        if _is_fused(module) or not (_front_end(module) or _unsupported(module)):
            continue
        label = f"{path or 'the model'} ({type(module).__name__})"
        if reason := _why_not(module):
            logger.warning("left %s: %s", label, reason)
        else:
            _swap(module)
            logger.info("swapped %s", label)
            swapped += 1
    logger.info("swapped %d modules", swapped)
    if not any(map(_is_fused, model.modules())):
        logger.warning(
            "accelerate swapped nothing in this %s. If it calls torchvision's deform_conv2d, "
            "roi_align or nms from code of its own, use fastheads.patch_torchvision()",
            type(model).__name__,
        )
    return model


def _swap(module: nn.Module) -> None:
    fused = _fused_class(parametrize.type_before_parametrizations(module))
    if parametrize.is_parametrized(module):
        # torch edits the class that it made for this module, and later drops it, so it stays on top.
        fused = type(type(module).__name__, (fused,), dict(vars(type(module))))
    module.__class__ = fused


def _library(cls: type) -> str:
    package, *_ = parts = cls.__module__.split(".")
    # Projects keep a copy of the DCNv2 extension anywhere in their own tree.
    return "dcn_v2" if parts[-1] == "dcn_v2" and package != "fastheads" else package


def _supported_base(cls: type) -> type | None:
    return next(
        (base for base in cls.__mro__ if base.__name__ in SUPPORTED.get(_library(base), ())), None
    )


def _front_end(module: nn.Module) -> type | None:
    return _supported_base(type(module))


def _unsupported(module: nn.Module) -> str | None:
    names = (base.__name__ for base in type(module).__mro__ if _library(base) in SUPPORTED)
    return next((UNSUPPORTED[name] for name in names if name in UNSUPPORTED), None)


def _is_fused(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__module__", "").startswith("fastheads.")


def _why_not(module: Any) -> str | None:
    base: Any = _front_end(module)
    if base is None:
        return _unsupported(module) or f"{type(module).__name__} is not RoIAlign"
    if "forward" in vars(module):
        return "its forward was replaced"
    if type(module).forward is not base.forward and not _is_fused(module):
        return f"a subclass of {base.__name__} with its own forward"
    if _library(base) == "dcn_v2" and not _is_built_like_dcn_v2(module, base):
        return "its layers or arguments are not those of the DCNv2 extension"
    if getattr(module, "pool_mode", "avg") != "avg" and not module.use_torchvision:
        return "max pooling"
    layers = getattr(module, "roi_layers", getattr(module, "level_poolers", ()))
    for layer in layers:
        if reason := None if _is_fused(layer) else _why_not(layer):
            return reason
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
            return "one op for all levels would skip the hooks on its layers"
    if len({(str(layer.output_size), layer.sampling_ratio, layer.aligned) for layer in layers}) > 1:
        return "its levels have different settings"
    return None


def _is_built_like_dcn_v2(module: nn.Module, base: Any) -> bool:
    """Copies of the extension get edited: to take a second input, say, or to add a norm."""
    layers, inputs = ({"conv_offset_mask"}, 1) if base.__name__ == "DCN" else (set(), 3)
    settings = "weight", "bias", "kernel_size", "stride", "padding", "dilation", "deformable_groups"
    return (
        all(hasattr(module, name) for name in settings)
        and {name for name, _ in module.named_children()} - {"parametrizations"} == layers
        and len(inspect.signature(base.forward).parameters) == 1 + inputs
        and not getattr(module, "extra_offset_mask", False)
    )


@functools.cache
def _fused_class(original: type) -> type:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        """This class has no importable name, so a pickle names the original."""
        return _new_fused, (original,), module.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__}
    members["__annotations__"] = getattr(original, "__annotations__", {})  # TorchScript reads them
    return type(original.__name__, (original,), members | _methods(_supported_base(original)))


def _methods(base: Any) -> dict[str, Any]:
    """A `forward` that leaves the calls that the ops do not serve to `base`, and what that needs."""
    library = importlib.import_module(f"fastheads.compat.{_library(base)}")
    fused = getattr(library, base.__name__).forward
    if _library(base) == "torchvision":  # whose front end turns to the original by itself
        return {"forward": fused}
    if scriptable := getattr(library, "SCRIPTABLE_FORWARDS", {}).get(base.__name__):
        choices = {"_fused_forward": fused, "_original_forward": base.forward}
        return {"forward": scriptable} | {name: _renamed(f, name) for name, f in choices.items()}

    @functools.wraps(fused)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()))
        features = first[0] if isinstance(first, (list, tuple)) and first else first
        is_served = not isinstance(features, Tensor) or direct.is_served(features)
        return (fused if is_served else base.forward)(module, *args, **kwargs)

    return {"forward": forward}


def _renamed(method: Any, name: str) -> Any:
    """A copy. TorchScript knows a method by its function's name, not by the attribute's."""
    copy = FunctionType(
        method.__code__, method.__globals__, name, method.__defaults__, method.__closure__
    )
    copy.__annotations__ = method.__annotations__
    return copy


def _new_fused(original: type) -> Any:
    return object.__new__(_fused_class(original))
