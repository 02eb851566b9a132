"""Loads the compiled modules, keeping the reason when one does not load."""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import NamedTuple


class Loaded(NamedTuple):
    module: ModuleType | None
    error: str | None


@functools.cache
def load(name: str, if_absent: str) -> Loaded:
    if importlib.util.find_spec(name) is None:
        return Loaded(None, if_absent)
    try:
        return Loaded(importlib.import_module(name), None)
    except ImportError as error:
        return Loaded(None, f"{name} failed to load: {error}")
