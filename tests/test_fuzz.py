"""A slice of the fuzzer's calls. test_sanitizers.py runs it again under ASan and UBSan."""

import os

import fuzzer

SEEDS = range(*map(int, os.environ.get("FASTHEADS_TEST_FUZZ", "0 700").split()))


def test_hostile_calls(cpu_target, deterministic):
    assert fuzzer.run(SEEDS) > 0.7 * len(SEEDS)
