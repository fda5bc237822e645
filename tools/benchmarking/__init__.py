"""The parts of `tools/benchmark.py`, some of which the other benchmarks share."""
