"""Arithmetic modulo 2^64, on the bits of int64 tensors. No signed operation here overflows."""

from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.convert import INT64_MAX, INT64_MIN


class Word:
    """An unsigned 64-bit number for each element of a tensor, or one Python number for all."""

    def __init__(self, bits: Tensor | int) -> None:
        self.bits: Any = (bits + 2**63) % 2**64 - 2**63 if isinstance(bits, int) else bits

    def __xor__(self, other: "Word") -> "Word":
        return Word(self.bits ^ other.bits)

    def __add__(self, other: "Word") -> "Word":
        # torch cannot add uint64. Terms of opposite signs cannot overflow, and forcing their signs
        # changes only the top bit of the sum.
        a, b = self.bits, other.bits
        return Word(((a & INT64_MAX) + (b | INT64_MIN)) ^ ((a ^ ~b) & INT64_MIN))

    def __mul__(self, other: "Word") -> "Word":
        a, b = (other.bits, self.bits) if isinstance(self.bits, int) else (self.bits, other.bits)
        if isinstance(a, int) or not a.is_cpu:  # A GPU's products wrap, and it lacks uint64's.
            return Word(a * b)
        b = a.new_full((), b) if isinstance(b, int) else b
        return Word((a.to(torch.uint64) * b.to(torch.uint64)).long())

    def __rshift__(self, count: int) -> "Word":
        return Word((self.bits >> count) & (2 ** (64 - count) - 1))

    def __mod__(self, modulus: int) -> Tensor:
        """The modulus is under 2^63."""
        # Where the top bit is set, the number is 2^64 more than its int64.
        excess = (self.bits < 0).long() * (-(2**64) % modulus)
        remainder: Tensor = (self.bits % modulus - excess) % modulus
        return remainder

    def turn(self, count: int) -> "Word":
        """Rotate to the right."""
        return self >> count ^ Word(self.bits << 64 - count)

    def smear(self) -> "Word":
        return self ^ self >> 47

    def where(self, condition: Tensor, other: "Word") -> "Word":
        return Word(torch.where(condition, self.bits, other.bits))
