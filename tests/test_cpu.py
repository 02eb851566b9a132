"""What is particular to the CPU back end: threads, memory, and the binary itself."""

import ctypes
import gc
import itertools
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import cases
import oracles
from comparison import as_tuple, assert_same, evaluate, with_leaves
from fastheads import ops
from fastheads.backends import cpu
from fastheads.bench.measure import torch_workspace
from fastheads.bench.workload import torch_runner

THREADED = {
    "deform_conv2d": {"channels": 160, "outs": 40, "size": (25, 30)},
    "taconv2d": {"channels": 64, "outs": 80, "size": (25, 30)},
    "roi_align": {"channels": 70, "count": 90},
    "pyramid_roi_align": {"channels": 70, "count": 90},
    "roi_align_sr": {"channels": 70, "outs": 40, "count": 210},
    "afe": {"rows": 100, "width": 300},
    "ccr": {"counts": (70, 200), "width": 300},
}


@pytest.mark.parametrize("name", cases.OPS)
def test_results_do_not_depend_on_the_number_of_threads(name, threads):
    arguments, results = cases.of(name, **THREADED[name]), []
    for count in (1, 2, 2, 3, 11):
        threads(count)
        results.append(evaluate(getattr(ops, name), arguments))
    for other in results[1:]:
        assert_same(other, results[0], 0)


@pytest.mark.parametrize("name", cases.OPS)
def test_calls_from_several_python_threads(name):
    arguments = cases.of(name, **THREADED[name])
    expected = evaluate(getattr(ops, name), arguments)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: evaluate(getattr(ops, name), arguments), range(8)):
            assert_same(actual, expected, 0)


def evaluate_all(seed):
    """Forward only: torch can refuse a backward pass in a forked process."""
    torch.manual_seed(seed)
    return [getattr(ops, name)(**cases.of(name, **THREADED[name])) for name in cases.OPS]


def test_calls_from_forked_data_loader_workers(threads):
    threads(2)  # so that the parent has a pool of threads, which a fork does not inherit
    expected = [evaluate_all(seed) for seed in range(2)]
    loader = DataLoader(range(2), None, num_workers=2, collate_fn=evaluate_all, timeout=120)
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


def test_repeated_calls_keep_no_memory():
    class Heap(ctypes.Structure):
        _fields_ = (("counters", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    calls = [(getattr(ops, name), *with_leaves(cases.of(name))) for name in cases.OPS]

    def in_use_after(count):
        for op, arguments, leaves in itertools.islice(itertools.cycle(calls), count):
            torch.autograd.grad(as_tuple(op(**arguments))[0].sum(), list(leaves.values()))
        garbage = gc.collect()  # which also empties Python's free lists
        counters = mallinfo().counters
        return counters[4] + counters[7], sys.getallocatedblocks(), garbage  # mapped and heap bytes

    gc.disable()
    try:  # the first round fills bounded caches
        (size, blocks, _), after = map(in_use_after, (10_000, 10_000))
    finally:
        gc.enable()
    assert after[0] - size < 30_000 and after[1] - blocks < 700
    assert after[2] < 700  # a cycle would hold its tensors until the next collection


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("taconv2d", {"batch": 1, "channels": 128, "outs": 128, "size": (80, 100)}),
        ("roi_align_sr", {"channels": 64, "outs": 64, "count": 400, "strides": (32,)}),
        ("afe", {"rows": 256, "width": 256, "units": 16}),
        ("ccr", {"counts": (256,), "width": 256, "units": 16}),
    ],
)
def test_training_takes_far_less_memory_than_the_plain_form(name, options, threads):
    threads(2)
    arguments = cases.of(name, **options)
    constants = {
        k: v
        for k, v in arguments.items()
        if k in ("rois", "strides", "counts", "stride", "padding", "dilation")
    }
    tensors = {key: value for key, value in arguments.items() if key not in constants}

    def workspace(function):
        runner = torch_runner(lambda **given: function(**given, **constants), tensors, True)
        runner()
        return torch_workspace(runner, torch.device("cpu"))

    assert workspace(getattr(ops, name)) < workspace(getattr(oracles, name)) / 2


def test_the_binary_does_not_link_torch():
    """That is why one build keeps working when torch is upgraded."""
    libraries = subprocess.check_output(["readelf", "-d", cpu.load().module.__file__], text=True)
    assert "libgomp" in libraries and "torch]" not in libraries and "libc10" not in libraries
    assert "libtorch" not in libraries


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_are_rounded_as_torch_rounds_them(cpu_target, dtype):
    """A float32 bias passes through a convolution of zeros: every half value, ties and neighbours."""
    halves = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    ties = (halves[1:] / 2 + halves[:-1] / 2).view(torch.int32)
    near = torch.cat([ties + step for step in (-1, 0, 1)]).view(torch.float32)
    bias = torch.cat([halves, near, torch.tensor([65519.9, 65520, 1e9, 3.4e38, 1e-30])])
    zeros = (
        torch.zeros(1, 1, 1, 1, dtype=dtype),
        torch.zeros(1, 2, 1, 1),
        torch.zeros(len(bias), 1, 1, 1),
    )
    output = ops.deform_conv2d(*zeros, bias).flatten()
    torch.testing.assert_close(output, bias.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 code")
def test_only_the_avx_builds_have_avx_instructions():
    """The linker keeps one copy of a template that the builds share, and it must be the baseline's."""
    command = ["objdump", "-dC", "--no-show-raw-insn", cpu.load().module.__file__]
    functions = re.split(r"\n[0-9a-f]+ <(.*)>:\n", subprocess.check_output(command, text=True))[1:]
    with_avx = [
        name
        for name, code in zip(functions[::2], functions[1::2], strict=True)
        if re.search(r":\tv[a-z]", code)
    ]
    # A clone is private to the build that made it.
    assert any("baseline::" in name for name in functions[::2]) and len(with_avx) > 100
    assert [
        name
        for name in with_avx
        if not re.search(r"\b(avx2|avx512|avx512_bf16)::|\[clone \.(isra|constprop)", name)
    ] == []
