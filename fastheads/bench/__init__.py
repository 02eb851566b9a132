"""The benchmarks behind `fastheads bench`. docs/benchmarks.md describes the method."""
