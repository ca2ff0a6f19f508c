"""FarmHash's Fingerprint64 on tensors, as csrc/tables/fingerprint.h has it for the kernels.

Each text is given by its little-endian words of 8 bytes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmx._portable.words import Word

K1, K2 = Word(0xB492B66FBE98F273), Word(0x9AE16A3B2F90404F)
K0 = Word(0xC3A5C85C97CB3127)
Pair = tuple[Word, Word]


def of_columns(columns: Sequence[Tensor]) -> Word:
    """Of texts of one length, which have a word in each of these int64 tensors."""
    words = [Word(column) for column in columns]
    if len(words) > 8:
        return _past_64(words)
    factor = _factor(8 * len(words))
    if len(words) <= 2:
        return _merge(*_from_8_to_16(words[0], words[-1], factor), factor)
    first = words[0] * (K1 if len(words) <= 4 else K2)
    outer, inner = _outer_words(first, words[1], words[-2], words[-1], factor)
    merged = _merge(outer, inner, factor)
    if len(words) <= 4:
        return merged
    third, fourth, inner = words[2] * factor, words[3], (outer + words[-4]) * factor
    churned = _churn(third + fourth, inner, (merged + words[-3]) * factor)
    return _merge(churned, third + (fourth + first).turn(18) + inner, factor)


def of_ascii(words: Sequence[Tensor], length: Tensor) -> Word:
    """Of texts of 4 to 24 ASCII characters, each of which ends where the three words end."""
    front, middle, back = words
    is_long, is_short, factor = length > 16, length < 8, _factor(length)
    # The bits before the text, in the word where it starts. No word is negative.
    skipped = (-length & 7) * 8
    ahead = torch.bitwise_right_shift(back, skipped)
    second = _straddling(middle, back, skipped)
    first = torch.where(length > 8, second, ahead)

    short = Word(length + (ahead & 0xFFFFFFFF) * 8), Word(back >> 32)
    medium = _from_8_to_16(Word(first), Word(back), factor)
    start = Word(_straddling(front, middle, skipped)) * K1
    long = _outer_words(start, Word(second), Word(middle), Word(back), factor)
    a, b = (short[i].where(is_short, long[i].where(is_long, medium[i])) for i in range(2))
    return _merge(a, b, factor)


def _straddling(low: Tensor, high: Tensor, skipped: Tensor) -> Tensor:
    # In two steps, since ONNX does not define a shift by 64.
    above = torch.bitwise_left_shift(high << 8, 56 - skipped)
    return torch.bitwise_right_shift(low, skipped) | above


def _factor(length: Tensor | int) -> Word:
    return Word(K2.bits + 2 * length)


def _merge(a: Word, b: Word, factor: Word) -> Word:
    return ((b ^ ((a ^ b) * factor).smear()) * factor).smear() * factor


def _churn(total: Word, turned: Word, added: Word) -> Word:
    return total.turn(43) + turned.turn(30) + added


def _from_8_to_16(first: Word, last: Word, factor: Word) -> Pair:
    """The two words to merge."""
    first = first + K2
    return last.turn(37) * factor + first, (first.turn(25) + last) * factor


def _outer_words(first: Word, second: Word, before_last: Word, last: Word, factor: Word) -> Pair:
    """The two words to merge, from 17 bytes on. `first` has been multiplied."""
    last = last * factor
    return _churn(first + second, last, before_last * K2), first + (second + K2).turn(18) + last


def _absorb(words: Sequence[Word], a: Word, b: Word) -> Pair:
    start = a + words[0]
    total = start + words[1] + words[2]
    return total + words[3], (b + start + words[3]).turn(21) + total.turn(44) + start


def _past_64(words: Sequence[Word]) -> Word:
    x, y = Word(81) * K2 + words[0], Word(81) * K1 + Word(113)
    z = (y * K2 + Word(113)).smear() * K2
    v = w = Word(0), Word(0)
    factor, weight = K1, Word(1)
    for at in range(0, len(words), 8):
        block = words[at : at + 8]
        if at + 8 >= len(words):
            block, factor, weight = words[-8:], Word(K1.bits + 2 * (z.bits & 0xFF)), Word(9)
            added = w[0] + Word((8 * len(words) - 1) % 64)
            v = v[0] + added, v[1]
            w = added + v[0], w[1]
        x, y, z = (
            (z + w[0]).turn(33) * factor,
            (y + v[1] + block[6]).turn(42) * factor + v[0] * weight + block[5],
            (x + y + v[0] + block[1]).turn(37) * factor ^ w[1] * weight,
        )
        v, w = (
            _absorb(block[:4], v[1] * factor, z + w[0]),
            _absorb(block[4:], x + w[1], y + block[2]),
        )
    left = _merge(v[0], w[0], factor) + y.smear() * K0 + z
    return _merge(left, _merge(v[1], w[1], factor) + x, factor)
