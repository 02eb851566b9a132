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
from fastheads.backends.triton import launch

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
MATRIX_OPS = ["deform_conv2d", "taconv2d", "roi_align_sr"]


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

    def launch(self, kernel, grid, tile, *args, **constants):
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        compiled = kernel.warmup(*args, grid=grid, **constants, **options)
        if compiled.hash not in self.seen:
            self.seen.add(compiled.hash)
            print(json.dumps(self.labels | describe(compiled)), flush=True)

    def run(self, name, dtype, channels=256, size=(4, 6), count=5, batch=2, **labels):
        self.labels = {"op": name, "dtype": str(dtype), "channels": channels, **labels}
        if name in ("afe", "ccr"):
            rows = {"counts": [count] * batch} if name == "ccr" else {"rows": count}
            arguments = cases.of(name, width=4 * channels, units=16, **rows)
        elif name == "roi_align_sr":
            image = 32 * size[0], 32 * size[1]
            arguments = cases.of(
                name, channels=channels, outs=channels, count=count, batch=batch, image=image
            )
        else:
            arguments = cases.of(name, channels=channels, outs=channels, size=size, batch=batch)
            arguments["input"] = arguments["input"].contiguous(memory_format=torch.channels_last)
        arguments = convert(arguments, dtype)
        if name == "taconv2d":  # as nn.TaConv passes them: slices, whose alignment varies
            both = torch.cat([arguments["offset_cls"], arguments["offset_reg"]], 1)
            arguments["offset_cls"], arguments["offset_reg"] = both.chunk(2, 1)
        evaluate(getattr(fastheads.ops, name), arguments)


def tf32(allowed):
    value = "tf32" if allowed else "ieee"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = value


def main(sm, group):
    triton.runtime.driver.set_active(AbsentGpu(sm))
    compiler, monkeypatch = Compiler(), pytest.MonkeyPatch()
    targets.emulate_gpu(monkeypatch, sm // 10)
    monkeypatch.setattr(launch, "launch", compiler.launch)
    tf32(True)
    if group in ("float16", "bfloat16", "float32"):
        for name in [*MATRIX_OPS, "afe", "ccr"]:
            compiler.run(name, getattr(torch, group))
            for size, count, batch in (((1, 1), 1, 1), ((16, 16), 32, 1), ((3, 7), 17, 16)):
                compiler.run(name, getattr(torch, group), 256, size, count, batch, resized=True)
        torch.use_deterministic_algorithms(True)
        for name in MATRIX_OPS[1:]:
            compiler.run(name, getattr(torch, group), deterministic=True)
    elif group == "narrow":
        for channels in (16, 32, 64, 128):
            for name in MATRIX_OPS[1:]:
                compiler.run(name, torch.float16, channels)
    elif group == "forced":
        tf32(False)
        for name in MATRIX_OPS[1:]:
            compiler.run(name, torch.float32, 21)
        for name in ("afe", "ccr"):
            compiler.run(name, torch.float64)
    elif group == "candidates":
        for rank in range(1, max(map(len, launch.CANDIDATES.values()))):
            launch.chosen.update(
                {key: tiles[rank % len(tiles)] for key, tiles in launch.CANDIDATES.items()}
            )
            for name in [*MATRIX_OPS[1:], "afe", "ccr"]:
                compiler.run(name, torch.float16, rank=rank)


if __name__ == "__main__":
    with fastheads.backend("triton"):
        main(int(sys.argv[1]), sys.argv[2])
