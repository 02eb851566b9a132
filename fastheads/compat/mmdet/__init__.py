"""mmdetection's RoI extractor. Where mmdetection is installed, importing this also registers types
that a config can name; see registry.py.
"""

import importlib
from importlib.util import find_spec

from fastheads.compat.mmdet.extractor import SingleRoIExtractor

__all__ = ["SingleRoIExtractor"]

if find_spec("mmdet") is not None:
    importlib.import_module(f"{__name__}.registry")
