"""`python -m torchmx` says what is installed, and `python -m torchmx check` tests it."""

import argparse

import torch

from torchmx import __version__
from torchmx._backend import cpu, cuda
from torchmx._check.report import check_everything


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torchmx", description=__doc__)
    parser.add_argument(
        "command",
        nargs="?",
        choices=["check"],
        help="compare every kernel, on each SIMD path and GPU of this machine, with known answers",
    )
    parser.add_argument("--gpu", action="store_true", help="with check: fail if there is no GPU")
    arguments = parser.parse_args()
    print(f"torchmx {__version__} on torch {torch.__version__}")
    print(f"SIMD: {cpu.SIMD}")
    if reason := cuda.why_unusable():
        print(f"CUDA: not {'used' if cuda.library_path() else 'built'}. {reason}")
    else:
        print(f"CUDA: built by {cuda.build_note()}")
    if arguments.command == "check":
        check_everything(needs_a_gpu=arguments.gpu)


if __name__ == "__main__":
    main()
