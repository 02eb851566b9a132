"""Patches torchvision as soon as the program imports it, and reports at exit.

Python runs this as it starts, in the program of `fastheads run` and in each Python process that the
program starts. Nothing heavy is imported before torchvision, since a program may set variables such
as OMP_NUM_THREADS ahead of importing torch.
"""

import atexit
import importlib.util
import os
import sys
from collections import Counter
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _PatchOnImport:
    """An import finder that leaves the finding to the others, and adds a step to the loading."""

    def __init__(self) -> None:
        self.patch: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torchvision":
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_patch(module: ModuleType) -> None:
            load(module)
            # A process that the program starts may belong to another environment.
            if self.patch is None and (_is_first() or importlib.util.find_spec("fastheads")):
                self.patch = importlib.import_module("fastheads").patch_torchvision()

        spec.loader.exec_module = load_and_patch
        return spec

    def report(self) -> None:
        served, declined = (self.patch.served, self.patch.declined) if self.patch else (None, None)
        if not (served or declined or _is_first()):
            return  # a helper process, such as a data loader's
        process = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
        line = f"fastheads served {_described(served or Counter())} in {process}"
        if declined:
            line += f", and left {_described(declined)} to torchvision"
        sys.stderr.write(line + "\n")  # one write, so that the lines of ranks do not mix


def _is_first() -> bool:
    return os.environ.get("FASTHEADS_RUN_PID") == str(os.getpid())


def _described(calls: Counter[str]) -> str:
    total = f"{calls.total():,} call{'' if calls.total() == 1 else 's'}"
    by_op = ", ".join(f"{op} {count:,}" for op, count in sorted(calls.items()))
    return f"{total} ({by_op})" if calls else total


def _run_the_hidden_sitecustomize() -> None:
    """Python runs only the first one on its path, and the environment may have its own."""
    later_paths = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later_paths)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":  # and not imported as a part of fastheads
    _finder = _PatchOnImport()
    sys.meta_path.insert(0, _finder)
    atexit.register(_finder.report)
    _run_the_hidden_sitecustomize()
