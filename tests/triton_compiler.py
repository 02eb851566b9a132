"""Compiles the Triton kernels with no GPU, just as their launchers would on one.

`python triton_compiler.py SM GROUP` prints a line of JSON for each kernel that the group's calls
compile. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import linecache
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import cases
import fastheads
import targets
from comparison import convert, evaluate
from fastheads.backends.triton import launch, products

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


class AbsentGpu:
    def __init__(self, sm):
        self.target = GPUTarget("cuda", sm, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def feature_load_bytes(ptx):
    """The widths of the loads that come from the source lines `values = tl.load(...)`."""
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]+)"', ptx))
    widths, source, inline = set(), "", False
    for line in ptx.splitlines():
        if "inline asm" in line:  # the line numbers inside it are not the source's
            inline = "begin" in line
        elif place := re.search(r"\.loc\s+(\d+) (\d+)", line):
            source = source if inline else linecache.getline(files[place[1]], int(place[2]))
        elif "values = tl.load(" not in source:
            continue
        elif load := re.search(r"\bld\.global\S*?(?:\.v(\d))?\.[bfu](\d+)", line):
            widths.add(int(load[1] or 1) * int(load[2]) // 8)
        elif copy := re.search(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, (\w+)", line):
            widths.add(int(copy[1], 0))
    return widths


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", cubin.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": sorted(set(re.findall(r"\b(wgmma|mma\.sync)", ptx))),
        "feature_load_bytes": sorted(feature_load_bytes(ptx)),
    }


class Compiler:
    def __init__(self):
        self.seen, self.labels = set(), {}

    def launch(self, kernel, grid, tile, *args):
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        compiled = kernel.warmup(*args, grid=grid, **options)
        if compiled.hash not in self.seen:
            self.seen.add(compiled.hash)
            print(json.dumps(self.labels | describe(compiled)), flush=True)

    def run(self, name, dtype, count=5, batch=2, **labels):
        self.labels = {"op": name, "dtype": str(dtype), **labels}
        if name == "product":
            a, b = torch.empty(count, 2304), torch.empty(256, 2304)
            products.multiply(a, b.T, torch.empty(256), torch.empty(count, 256))
        else:
            rows = {"counts": [count] * batch} if name == "ccr" else {"rows": count}
            arguments = cases.of(name, width=1024, units=16, **rows)
            evaluate(getattr(fastheads.ops, name), convert(arguments, dtype))


def main(sm, group):
    triton.runtime.driver.set_active(AbsentGpu(sm))
    compiler, monkeypatch = Compiler(), pytest.MonkeyPatch()
    targets.emulate_gpu(monkeypatch)
    monkeypatch.setattr(launch, "launch", compiler.launch)
    if group == "candidates":
        for rank in range(1, max(map(len, launch.CANDIDATES.values()))):
            for name, tiles in launch.CANDIDATES.items():
                launch.chosen[name] = tiles[rank % len(tiles)]
                compiler.run(name, torch.float16, rank=rank)
        return
    for name in ["afe", "ccr", "product"] if group == "float32" else ["afe", "ccr"]:
        compiler.run(name, getattr(torch, group))
        for count, batch in ((1, 1), (32, 1), (17, 16), (9000, 1)):
            compiler.run(name, getattr(torch, group), count, batch, resized=True)


if __name__ == "__main__":
    with fastheads.backend("triton"):
        main(int(sys.argv[1]), sys.argv[2])
