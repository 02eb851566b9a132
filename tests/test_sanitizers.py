"""Runs the kernel tests again on builds with AddressSanitizer and UndefinedBehaviorSanitizer."""

import subprocess
import sys

import pytest

import native_builds
import targets

FILES = [
    "test_deform.py",
    "test_roi.py",
    "test_gated_pointwise.py",
    "test_every_op.py",
    "test_fuzz.py",
    "test_suppression.py",
    "test_bfloat16.py",
    "test_cuda_kernels.py",
]


@pytest.mark.skipif(targets.HAS_GPU, reason="compute-sanitizer covers a GPU")
@pytest.mark.parametrize(
    ("module", "selection"),
    [
        ("_emulated_cuda", "cuda-emulated and not changes_no_bit"),
        ("_cpu", "cpu-avx or cpu-baseline"),
    ],
    ids=["cuda", "cpu"],
)
def test_kernels_are_clean(module, selection):
    native_builds.build(module, sanitized=True)
    files = [native_builds.ROOT / "tests" / name for name in FILES]
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-k", selection, *files]
    result = subprocess.run(
        command, env=native_builds.sanitized_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:5000]
