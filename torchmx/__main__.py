"""`python -m torchmx` says what is installed."""

import torch

from torchmx import __version__
from torchmx._backend import cpu


def main() -> None:
    print(f"torchmx {__version__} on torch {torch.__version__}")
    print(f"SIMD: {cpu.SIMD}")
    print("CUDA: not built")


if __name__ == "__main__":
    main()
