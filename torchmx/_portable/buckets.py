"""The OOV bucket of a key: Fingerprint64 of its decimal text, or of a tuple's bytes."""

import torch
from torch import Tensor

from torchmx._ops.tables.strings import buckets_of
from torchmx._portable import fingerprint
from torchmx._portable.constants import Constants, take
from torchmx._portable.words import Word
from torchmx.tables._keys.columns import parts_of
from torchmx.tables._keys.kind import Column, Tuples

# Texts of under 4 characters have a formula of their own. They are so few that a table is quicker.
_SHORT = range(-99, 1000)
_INVERSE_OF_625 = Word(pow(625, -1, 2**64))


class Buckets(Constants):
    """A *group* is four decimal digits. Five of them make any 64-bit number."""

    group_texts: Tensor
    group_lengths: Tensor
    short_buckets: Tensor
    takes_fingerprints = False  # Whether the keys are hashed already.

    def __init__(self, count: int, device: torch.device, takes_fingerprints: bool) -> None:
        super().__init__()
        self.count, self.takes_fingerprints = count, takes_fingerprints
        if count == 1 or takes_fingerprints:
            return
        groups = torch.arange(10**4, device="cpu")
        texts = sum((groups // 10 ** (3 - i) % 10 + ord("0")) << 8 * i for i in range(4))
        # A group of zeros must not count, wherever it stands.
        lengths = torch.where(groups > 0, sum(groups >= 10**i for i in range(4)), -20)
        short = torch.tensor(sorted(_SHORT, key=lambda x: x % len(_SHORT)), device="cpu")
        buckets = buckets_of(short, None, False, torch.ones_like(short, dtype=torch.bool), count)
        tables = {"group_texts": texts, "group_lengths": lengths, "short_buckets": buckets}
        for name, table in tables.items():
            self.register_buffer(name, torch.as_tensor(table, device=device), persistent=False)

    def forward(self, keys: Column, ids: Tensor, unknown: Tensor, first: Tensor | int) -> Tensor:
        """`ids`, but for each unknown key its bucket, counted from `first`."""
        if self.count == 1:
            return torch.where(unknown, first, ids)
        data = parts_of(keys)[0]
        if self.takes_fingerprints:
            return torch.where(unknown, Word(data.long()) % self.count + first, ids)
        words = data.long().unbind(-1) if isinstance(keys, Tuples) else [data.long()]
        # Stacking ends inductor's loop. In one long loop with the hash, the cache misses of
        # successive lookups could not overlap.
        ids, unknown, *words = torch.stack([ids, unknown.long(), *words]).unbind()
        if isinstance(keys, Tuples):
            buckets = fingerprint.of_columns(words) % self.count
        else:
            buckets = self._of_integers(words[0].flatten(), data.dtype is not torch.uint64)
        return torch.where(unknown != 0, buckets.reshape(ids.shape) + first, ids)

    def _of_integers(self, bits: Tensor, is_signed: bool) -> Tensor:
        hashed = fingerprint.of_ascii(*self._text_of(bits, is_signed)) % self.count
        is_short = (bits >= _SHORT.start * is_signed) & (bits < _SHORT.stop)
        return torch.where(is_short, take(self.short_buckets, bits % len(_SHORT)), hashed)

    def _text_of(self, bits: Tensor, is_signed: bool) -> tuple[tuple[Tensor, ...], Tensor]:
        """Three words that end with the text, and its length."""
        minus = (bits < 0).long()
        groups = _groups_of(Word(bits) * Word(1 - 2 * minus) if is_signed else Word(bits))
        length = torch.ones_like(bits)
        for i, group in enumerate(groups):
            length = length.maximum(take(self.group_lengths, group) + 4 * i)
        e, d, c, b, a = (take(self.group_texts, group) for group in groups)
        words = (a * 2**32, b + c * 2**32, d + e * 2**32)
        if not is_signed:
            return words, length
        # The sign takes the place of the last leading zero.
        length = length + minus
        start = 24 - length
        change = torch.bitwise_left_shift(minus * (ord("0") - ord("-")), (start & 7) * 8)
        return tuple(x - change * ((start & 24) == 8 * i) for i, x in enumerate(words)), length


def _groups_of(number: Word) -> list[Tensor]:
    """The lowest comes first. 10^4 is 16 * 625, and an exact division by 625 is a product."""
    groups = []
    for _ in range(4):
        sixteenth = (number >> 4).bits
        excess = sixteenth % 625
        groups.append(excess * 16 + (number.bits & 15))
        number = Word(sixteenth - excess) * _INVERSE_OF_625
    return [*groups, number.bits]
