"""Tests of the native kernels that need no TensorFlow. docs/gpu.md describes them."""
