"""The CPU kernels, built for any processor."""
