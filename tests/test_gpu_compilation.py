"""The GPU kernels compile as they should, with no GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cases
import targets
from comparison import assert_same, check_against_oracle, evaluate
from fastheads import ops
from fastheads.backends.cuda import module as cuda_module

ROOT = Path(__file__).resolve().parents[1]
SHARED_BYTES = 99 << 10  # the least of any GPU from sm_80 on
both_architectures = pytest.mark.parametrize("sm", [80, 90])


@both_architectures
@pytest.mark.parametrize(
    "group", ["float16", "bfloat16", "float32", "narrow", "forced", "candidates"]
)
def test_triton_kernels(sm, group):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests/triton_compiler.py", str(sm), group]
    kernels = [
        json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()
    ]
    assert len({kernel["kernel"] for kernel in kernels}) == (5 if group == "narrow" else 8)
    for kernel in kernels:
        assert not kernel.get("resized"), f"a new size caused a compile: {kernel}"
        assert kernel["shared_bytes"] <= SHARED_BYTES, kernel
        if not kernel["kernel"].startswith("gated"):
            assert kernel["tensor_cores"], kernel
            if sm == 90 and group in ("float16", "bfloat16", "float32"):
                assert kernel["tensor_cores"] == ["wgmma"], kernel
        if group not in ("forced", "candidates"):
            assert kernel["spilled_bytes"] == 0, kernel
            if not kernel["kernel"].endswith("parameter_grads"):
                assert kernel["feature_load_bytes"] == [16], kernel


@both_architectures
@pytest.mark.parametrize(("source", "count"), [("deform", 23), ("roi", 23)])
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_kernels(sm, source, count, tmp_path):
    command = [
        *("nvcc", "-std=c++17", "-O3", f"-I{ROOT}/csrc", f"-arch=sm_{sm}", "-cubin", "-Xptxas=-v"),
        *("-Werror=all-warnings", "--keep", f"{ROOT}/csrc/cuda/{source}.cu"),
    ]
    report = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stderr
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"] * count

    entries = (tmp_path / f"{source}.ptx").read_text().split(".entry ")[1:]
    vector_kernel = (
        r"(sample|coordinate|pool|backward)_kernelI(6__halfLi8|13__nv_bfloat16Li8|fLi4|dLi2)E"
    )
    wide = [entry for entry in entries if re.search(vector_kernel, entry.splitlines()[0])]
    assert len(wide) >= 8
    for entry in wide:
        assert re.search(r"ld\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)", entry), (
            entry.splitlines()[0]
        )
    assert any("add.v4.f32" in entry or "v4.f32.add" in entry for entry in entries) == (sm == 90)


@pytest.mark.skipif(targets.HAS_GPU, reason="the real kernels run instead")
@pytest.mark.parametrize("name", cases.OPS[:5])
def test_the_kernels_for_gpus_without_vector_atomics(name, monkeypatch):
    target = targets.Target("cuda")
    with target.activate(monkeypatch):
        expected = evaluate(getattr(ops, name), arguments := cases.of(name, channels=32))
        targets.emulate_gpu(monkeypatch, major=8)
        assert_same(check_against_oracle(name, arguments, target), expected, 1e-6)


@pytest.mark.skipif(
    targets.HAS_GPU or not cuda_module.load().module, reason="needs CUDA and no GPU"
)
@pytest.mark.parametrize("name", ["deform_conv2d", "roi_align"])
def test_the_real_module_reaches_the_cuda_runtime(name, monkeypatch):
    real = cuda_module.load()
    with targets.Target("cuda").activate(monkeypatch), torch.no_grad():
        monkeypatch.setattr(cuda_module, "load", lambda: real)
        with pytest.raises(RuntimeError, match="fastheads: CUDA error"):
            getattr(ops, name)(**cases.of(name))
