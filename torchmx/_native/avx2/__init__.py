"""The CPU kernels, built for AVX2."""
