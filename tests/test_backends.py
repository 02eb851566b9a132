"""Which back end runs, and what is said when a native one cannot."""

import subprocess
import sys
import warnings

import pytest
import torch

import cases
import fastheads
import oracles
import targets
from comparison import assert_same, convert, evaluate
from fastheads import backends, ops
from fastheads.backends import cpu, native
from fastheads.backends.cuda import module as cuda_module


@pytest.fixture
def ran(monkeypatch):
    """The back ends that were asked to run, with the kernels themselves left out."""
    log = []
    for name, module in backends.BACKENDS.items():
        for phase in ("forward", "backward"):
            monkeypatch.setattr(module, phase, lambda *_, entry=name: log.append(entry))
    return log


def test_a_forced_back_end_also_runs_the_backward_pass(ran):
    arguments = cases.afe()
    arguments["x"].requires_grad_()
    with fastheads.backend("reference"):
        output = ops.afe(**arguments)
    output.sum().backward()
    ops.afe(**arguments)
    assert ran == ["reference", "reference", "cpu"]


def test_a_forced_back_end_that_cannot_run_says_why():
    with fastheads.backend("cuda"), pytest.raises(RuntimeError, match="not on a GPU"):
        ops.roi_align(**cases.roi_align())
    with pytest.raises(ValueError, match="backend must be one of"), fastheads.backend("metal"):
        pass


@pytest.mark.parametrize(
    ("name", "options", "dtype", "tf32", "major", "expected"),
    [
        ("taconv2d", {"channels": 32}, torch.float16, None, 9, "triton"),
        ("taconv2d", {"channels": 32}, torch.float16, None, 7, "cuda"),
        ("taconv2d", {"channels": 32, "groups": 4}, torch.bfloat16, None, 8, "cuda"),
        ("taconv2d", {"channels": 32}, torch.float64, "matmul", 9, "cuda"),
        ("deform_conv2d", {"channels": 32}, torch.float32, "matmul", 9, "triton"),
        ("deform_conv2d", {"channels": 32}, torch.float32, "conv", 9, "cuda"),
        ("roi_align_sr", {"channels": 32}, torch.float32, "conv", 9, "triton"),
        ("roi_align_sr", {"channels": 32}, torch.float32, "matmul", 9, "cuda"),
        ("roi_align_sr", {"channels": 32, "output_size": 14}, torch.float16, None, 9, "cuda"),
        ("pyramid_roi_align", {"channels": 32}, torch.float16, None, 9, "cuda"),
        ("ccr", {}, torch.float64, None, 7, "triton"),
    ],
)
def test_the_rule_on_a_gpu(ran, monkeypatch, name, options, dtype, tf32, major, expected):
    pytest.importorskip("triton")
    targets.emulate_gpu(monkeypatch, major)
    with (
        targets.fp32_precision(torch.backends.cuda.matmul, "tf32" if tf32 == "matmul" else "ieee"),
        targets.fp32_precision(torch.backends.cudnn.conv, "tf32" if tf32 == "conv" else "ieee"),
    ):
        getattr(ops, name)(**convert(cases.of(name, **options), dtype))
    assert ran == [expected]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("pass", "False True"),
        (
            "torch.set_float32_matmul_precision('high'); torch.backends.cudnn.allow_tf32 = False",
            "True False",
        ),
        ("torch.backends.fp32_precision = 'tf32'", "True True"),
    ],
)
def test_tf32_follows_both_the_old_and_the_new_settings(setting, expected):
    program = (
        f"import torch; from fastheads import calls; from fastheads.backends import gpu; {setting}\n"
        "print(gpu.allows_tf32(calls.DeformCall(*[None] * 8)), gpu.allows_tf32(calls.RoiCall(*[None] * 6)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == expected


def test_without_native_kernels_the_reference_runs_and_warns_once(monkeypatch):
    monkeypatch.setattr(cpu, "load", lambda: native.Loaded(None, "libgomp is missing"))
    monkeypatch.setattr(backends, "_reported", set())
    arguments = cases.roi_align()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = evaluate(ops.roi_align, arguments)
        ops.afe(**cases.afe())
    assert [str(warning.message) for warning in caught] == [
        "fastheads is using its slow reference ops: libgomp is missing"
    ]
    assert_same(actual, evaluate(oracles.roi_align, arguments), 1e-5)


def test_a_module_that_fails_to_load_keeps_its_error(tmp_path, monkeypatch):
    (tmp_path / "broken_kernels.so").write_text("not a library")
    monkeypatch.syspath_prepend(tmp_path)
    assert "broken_kernels failed to load: " in native.load("broken_kernels", "absent").error


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_80 sm_90", (8, 9), True),
        ("sm_86 sm_90", (8, 0), False),
        ("sm_80 sm_90", (10, 0), False),
        ("sm_90 compute_90", (12, 0), True),
        ("sm_100a", (10, 3), False),
        ("sm_120 compute_120", (7, 5), False),
    ],
)
def test_which_gpus_a_build_covers(built, capability, runs):
    assert cuda_module.covers(built, capability) == runs


def test_importing_is_light():
    program = "import sys, torch; before = set(sys.modules); import fastheads; print(*set(sys.modules) - before)"
    added = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = ("triton", "torchvision", "torch._dynamo", "fastheads.bench", "fastheads.models")
    assert "fastheads.nn" in added and not [name for name in added if name.startswith(heavy)]


def test_an_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("FASTHEADS_CPU_ISA", "baseline")
    assert cpu.instruction_set.__wrapped__() == "baseline"
    monkeypatch.setenv("FASTHEADS_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match="FASTHEADS_CPU_ISA is 'mmx'"):
        cpu.instruction_set.__wrapped__()
