"""Time, memory and quality of manyclass beside its peers. Run `python -m benchmarks --help`."""
