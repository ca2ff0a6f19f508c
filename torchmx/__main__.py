"""`python -m torchmx` says what is installed."""

import torch

from torchmx import __version__
from torchmx._backend import cpu, cuda


def main() -> None:
    print(f"torchmx {__version__} on torch {torch.__version__}")
    print(f"SIMD: {cpu.SIMD}")
    print(f"CUDA: {'built' if cuda.library_path() else 'not built'}")


if __name__ == "__main__":
    main()
