"""The CPU kernels, in the fastest build that this processor runs."""

import importlib
import os
from types import ModuleType

from torch import Tensor

from torchmx._backend.views import (
    CategoricalJob,
    Key,
    Pair,
    either_view,
    key_view,
    packed,
    packed_pair,
    view_of,
)
from torchmx._native.processor import runs_avx2


def _choose_simd() -> str:
    available = ["avx2", "portable"] if runs_avx2() else ["portable"]
    chosen = os.environ.get("TORCHMX_SIMD") or available[0]
    if chosen not in available:
        raise ValueError(f"TORCHMX_SIMD is {chosen!r}, but this processor runs only {available}.")
    return chosen


SIMD = _choose_simd()


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"torchmx._native.{SIMD}.{name}")


_keys = _load("keys")
_poisson = _load("poisson")
_multinomial = _load("multinomial")
_categorical = _load("categorical")
_alias = _load("alias")
_table_change = _load("table_change")
_table_lookup = _load("table_lookup")
_text = _load("text")


def can_wait(tensor: Tensor) -> bool:
    return True


def derive_keys(parents: Tensor, data: Tensor, children: Tensor, split: bool) -> None:
    _keys.derive(view_of(parents), view_of(data), children, split)


def poisson(rates: Tensor, key: Key, out: Tensor, check: bool) -> int | None:
    """With `check`, return the index of the first bad element of `out`, if there is one."""
    bad: int | None = _poisson.sample(view_of(rates), key_view(key), view_of(out), check)
    return bad if check else None


def multinomial(
    weights: Tensor, key: Key, out: Tensor, normalized: bool, check: bool
) -> int | None:
    """With `check`, return the index of the first bad row, if there is one."""
    bad: int | None = _multinomial.sample(
        view_of(weights), key_view(key), view_of(out), weights.shape[-1], normalized, check
    )
    return bad if check else None


def categorical(job: CategoricalJob, check: bool) -> int | None:
    """With `check`, return the index of the first bad row, if there is one."""
    bad: int | None = _categorical.sample(*job.arguments(), check)
    return bad if check else None


def alias(table: Tensor, key: Tensor, out: Tensor) -> None:
    _alias.sample(packed(table), packed(key), view_of(out))


def change_table(
    change: int, slots: Tensor, keys: Tensor, values: Tensor | None, seed: int
) -> None:
    _table_change.change(change, slots, view_of(keys), packed(values), seed)


def look_up(
    slots: Tensor, keys: Tensor, default: Tensor | None, rows: Tensor | None, out: Tensor
) -> int | None:
    """Return the index of a key whose probe shows that the table is damaged, if there is one."""
    damaged: int | None = _table_lookup.look_up(
        slots,
        view_of(keys),
        packed(default),
        packed(rows),
        out,
    )
    return damaged


def identify(slots: Tensor, strings: Pair, stored: Pair | None, out: Tensor) -> int | None:
    """Return the index of a string that meets damage, if there is one."""
    damaged: int | None = _text.identify(slots, packed_pair(strings), packed_pair(stored), out)
    return damaged


def assign_buckets(keys: Tensor | Pair, needed: Tensor, buckets: int, out: Tensor) -> int | None:
    """Return the index of a string with damaged offsets, if there is one."""
    damaged: int | None = _text.assign_buckets(*either_view(keys), packed(needed), buckets, out)
    return damaged


def copy_strings(
    source: Tensor, fallback: Tensor, starts: Tensor, offsets: Tensor, out: Tensor
) -> None:
    _text.copy_strings(packed(source), packed(fallback), starts, offsets, out)
