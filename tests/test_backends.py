"""Which back end runs, and what is said when a native one cannot."""

import subprocess
import sys
import warnings

import pytest

import cases
import fastheads
import oracles
import targets
from comparison import assert_same, evaluate
from fastheads import backends, ops
from fastheads.backends import cpu, gpu, native, triton
from fastheads.backends.cuda import module as cuda_module


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())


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


@pytest.mark.parametrize("name", cases.OPS)
def test_each_op_has_one_back_end_on_a_gpu(ran, monkeypatch, name):
    pytest.importorskip("triton")
    targets.emulate_gpu(monkeypatch)
    getattr(ops, name)(**cases.of(name))
    own, other = ("triton", "cuda") if name in ("afe", "ccr") else ("cuda", "triton")
    assert ran == [own]
    with fastheads.backend(other), pytest.raises(RuntimeError, match=f"in the cpu and {own} back"):
        getattr(ops, name)(**cases.of(name))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("pass", True),
        ("torch.set_float32_matmul_precision('high')", False),
        ("torch.backends.fp32_precision = 'tf32'", False),
    ],
)
def test_three_tf32_products_stand_in_only_for_true_float32(setting, expected):
    program = f"""
import torch
from fastheads.backends import gpu
from fastheads.backends.cuda import products
gpu.why_not, gpu.capability = lambda device: None, lambda device: (9, 0)
{setting}
a = torch.empty(33600, 2304, device="meta")
print(products._suits_tf32x3(a, a[:256].T))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{expected}\n"


def check_one_warning(name, reason):
    arguments = cases.of(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = evaluate(getattr(ops, name), arguments)
        getattr(ops, name)(**arguments)
    (message,) = (str(warning.message) for warning in caught)
    assert message.startswith("fastheads is using its slow reference ops") and reason in message
    assert_same(actual, evaluate(getattr(oracles, name), arguments), 1e-5)


@pytest.fixture
def real_module_on_a_gpu(monkeypatch):
    if targets.HAS_GPU or not cuda_module.load().module:
        pytest.skip("needs the CUDA module and no driver")
    monkeypatch.setattr(gpu, "why_not", lambda device: None)
    monkeypatch.setattr(gpu, "run_on", lambda index, function, *args: function(0))
    monkeypatch.setattr(cuda_module, "why_not", cuda_module.why_not.__wrapped__)
    return lambda *capability: monkeypatch.setattr(gpu, "capability", lambda device: capability)


def test_a_driver_that_is_too_old_falls_back(real_module_on_a_gpu):
    real_module_on_a_gpu(9, 0)  # CUDA reports no driver as it does an old one
    check_one_warning("roi_align", "driver version is insufficient")


def test_a_jetson_falls_back(real_module_on_a_gpu):
    real_module_on_a_gpu(8, 7)
    check_one_warning("deform_conv2d", "TORCH_CUDA_ARCH_LIST=8.7")


def test_triton_without_a_c_compiler_falls_back(monkeypatch):
    pytest.importorskip("triton")
    targets.emulate_gpu(monkeypatch)
    monkeypatch.setattr(triton, "why_not_compile", triton.why_not_compile.__wrapped__)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    check_one_warning("afe", "Triton needs a C compiler")


def test_without_native_kernels_the_reference_runs_and_warns_once(monkeypatch):
    monkeypatch.setattr(cpu, "load", lambda: native.Loaded(None, "libgomp is missing"))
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
        ("sm_80 sm_90", (8, 7), False),
        ("sm_80 compute_80", (8, 7), True),
        ("sm_87", (8, 7), True),
        ("sm_87", (8, 9), False),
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
