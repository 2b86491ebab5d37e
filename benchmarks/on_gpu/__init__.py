"""The parts of benchmarks/gpu.py, which puts tests/ on the path for them."""
