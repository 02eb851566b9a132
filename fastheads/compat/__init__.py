"""The fused ops under other libraries' names and signatures."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("torchvision", "mmcv", "mmdet", "detectron2", "dcn_v2"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
