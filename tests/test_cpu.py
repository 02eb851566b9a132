"""What is particular to the CPU back end: threads, memory, and the binary itself."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cases
import oracles
from comparison import assert_same, evaluate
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
