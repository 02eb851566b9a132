"""A slice of the fuzzer's calls. test_sanitizers.py runs it again under ASan and UBSan."""

import os
import random

import fuzzer
import torch

import fastheads
from comparison import LIMITS
from fastheads.backends import cuda

GIVEN_SEEDS = [int(number) for number in os.environ.get("FASTHEADS_TEST_FUZZ", "").split()]


def test_hostile_calls(cpu_target, deterministic):
    seeds = range(*GIVEN_SEEDS or [700])
    assert fuzzer.run(seeds, fuzzer.call) > 0.7 * len(seeds)


def test_hostile_calls_in_cuda(cuda_target, deterministic, monkeypatch):
    """Calls with ordinary values must also agree with the CPU kernels."""
    # oneDNN stands in for cuDNN here. In bfloat16, its weight gradient has garbage in the taps that
    # meet only padding.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def call(seed):
        limit = random.Random(-seed).choice([1 << 28, 1 << 28, 200_000, 30_000])
        monkeypatch.setattr(cuda, "SCRATCH_BYTES", limit)
        outcome = fuzzer.call(seed, fuzzer.CUDA_OPS, cuda_target.device)
        if outcome and outcome.is_ordinary:
            with fastheads.backend("cpu"):
                expected = fuzzer.call(seed, fuzzer.CUDA_OPS)
            limit = 5 * max(LIMITS[result.dtype] for result in expected.results)
            for actual, right in zip(outcome.results, expected.results, strict=True):
                scale = right.abs().max().item() if right.numel() else 0
                torch.testing.assert_close(
                    actual.cpu(), right, rtol=0, atol=limit * max(scale, 0.01)
                )
        return outcome

    seeds = range(*GIVEN_SEEDS or [150])
    assert fuzzer.run(seeds, call) > 0.7 * len(seeds)
