"""Reads registers, spills and inner loops from compiled CUDA kernels, with Triton's cuobjdump."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import triton

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


@dataclass
class Kernel:
    registers: int
    stack_bytes: int
    code: list  # (address, instruction)

    def count(self, pattern):
        return sum(bool(re.search(pattern, text)) for _, text in self.code)

    def loops(self):
        for address, text in self.code:
            if (jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(jump[1], 16) < address:
                span = range(int(jump[1], 16), address + 1)
                yield Kernel(0, 0, [line for line in self.code if line[0] in span])

    def inner_loop(self, loads):
        """The shortest loop that multiplies, and has at least that many 16-byte loads."""
        loops = [loop for loop in self.loops() if loop.count("FFMA") >= 2 * loads]
        loops = [loop for loop in loops if loop.count(r"LDG\.E\.128") >= loads]
        return min(loops, key=lambda loop: len(loop.code))

    def loads_in_flight(self):
        """The most 16-byte loads that are issued and not yet read, in program order."""
        pending, most = [], 0
        for _, text in self.code:
            registers = [int(number) for number in re.findall(r"\bR(\d+)", text)]
            pending = [
                first for first in pending if not {*range(first, first + 4)} & {*registers[1:]}
            ]
            if "LDG.E.128" in text:
                pending.append(registers[0])
                most = max(most, len(pending))
        return most


def read(binary, sm):
    """Each kernel for that architecture, by a name such as `pool_kernel<__half, 8>`."""

    def dump(flag):
        command = [TOOLS / "cuobjdump", "-arch", f"sm_{sm}", flag, binary]
        text = subprocess.check_output(command, env={"PATH": str(TOOLS)}, text=True)
        text = subprocess.check_output(["c++filt"], input=text, text=True)
        return re.sub(r"fastheads::cuda::|\(anonymous namespace\)::|void ", "", text)

    def name_of(signature):
        return re.match(r"\s*([\w:]+(<.*?>)?)", signature)[1]

    usage = re.findall(r"Function (.*):\n\s*REG:(\d+) STACK:(\d+)", dump("-res-usage"))
    kernels = {name_of(name): Kernel(int(regs), int(stack), []) for name, regs, stack in usage}
    for part in dump("-sass").split("Function :")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", part)
        kernels[name_of(part)].code = [(int(address, 16), text) for address, text in lines]
    return kernels
