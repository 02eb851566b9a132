"""`fastheads.accelerate`.

A module is swapped by giving it a subclass of its own class that has a front end's `forward`. It
stays the same object, so its parameters, hooks, mode and `isinstance` checks are untouched.
"""

import functools
import importlib
import logging
from typing import Any, TypeVar

from torch import Tensor, nn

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
}
UNSUPPORTED = {
    **dict.fromkeys(("RoIAlignRotated", "ROIAlignRotated", "RiRoIAlignRotated"), "rotated boxes"),
    **dict.fromkeys(("RoIPool", "PSRoIPool"), "max pooling"),
    **dict.fromkeys(("PSRoIAlign", "DeformRoIPool", "PrRoIPool"), "another kind of pooling"),
}


def accelerate(model: Model) -> Model:
    """Swaps every module that the fused ops can replace exactly, in place, and returns the model.

    The `fastheads` logger reports each swap at INFO, and each module left alone at WARNING.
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
            module.__class__ = _fused_class(module.__class__)
            logger.info("swapped %s", label)
            swapped += 1
    logger.info("swapped %d modules", swapped)
    return model


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0]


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


@functools.cache
def _fused_class(original: type) -> type:
    base = _supported_base(original)
    assert base is not None
    front_end = getattr(
        importlib.import_module(f"fastheads.compat.{_library(base)}"), base.__name__
    )

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        """This class has no importable name, so a pickle names the original."""
        return _new_fused, (original,), module.__getstate__()

    # torchvision's front end does this itself, in code that can be scripted.
    forward = (
        front_end.forward if _library(base) == "torchvision" else _or_original(front_end, base)
    )
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    members["__annotations__"] = getattr(original, "__annotations__", {})  # TorchScript reads them
    return type(original.__name__, (original,), members)


def _or_original(front_end: Any, original: Any) -> Any:
    """The front end's `forward`, which leaves a device that has no native kernels to the original."""

    @functools.wraps(front_end.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()))
        features = first[0] if isinstance(first, (list, tuple)) and first else first
        is_served = not isinstance(features, Tensor) or direct.is_served(features)
        return (front_end if is_served else original).forward(module, *args, **kwargs)

    return forward


def _new_fused(original: type) -> Any:
    return object.__new__(_fused_class(original))
