"""The bodies of the kernel ops, for either device. pyx/bindings/kernels.pyx has the code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

def derive_keys(key: Tensor, data: Tensor | int, split: bool) -> Tensor: ...

class Elementwise:
    def __init__(self, sampler: Any, record: Callable[..., Any]) -> None: ...
    def kernel_op(self, *given: Any) -> Tensor: ...
    def public_op(self, *given: Any) -> Tensor: ...
    def sample(
        self,
        parameters: tuple[Tensor | float, ...],
        shape: Sequence[int],
        dtype: torch.dtype | None,
        key: Tensor | None,
        generator: torch.Generator | None,
        check: bool,
        out: Tensor | None = None,
    ) -> Tensor:
        """The result is `out` if the kernel could write into that."""

def parameters_are_coarse(rule: int, values: Sequence[float]) -> bool: ...
def parameters_are_valid(rule: int, values: Sequence[float]) -> bool: ...

# Each takes what words its errors, and then the arguments of an op's schema.
formula: Callable[..., Any]
dropout: Callable[..., Any]
permutation: Callable[..., Any]
segments: Callable[..., Any]
multinomial: Callable[..., Any]
sample_multinomial: Callable[..., Any]
race: Callable[..., Any]
alias: Callable[..., Any]
categorical: Callable[..., Any]
sample_categorical: Callable[..., Any]
find_cuts: Callable[..., Any]
kept_bitmask: Callable[..., Any]
softmax: Callable[..., Any]
log_prob: Callable[..., Any]
log_softmax: Callable[..., Any]
softmax_gradient: Callable[..., Any]
eager_softmax_gradient: Callable[..., Any]
penalize: Callable[..., Any]
penalized: Callable[..., Any]

# The bodies of the ops of tables, strings and sets. docs/reference/ops.md describes them.
def hash_table_build(
    keys: Tensor, values: Tensor | None = None, seed: int | None = None
) -> Tensor: ...
def hash_table_lookup(
    slots: Tensor,
    keys: Tensor,
    default: Tensor | int,
    rows: Tensor | None = None,
    offsets: Tensor | None = None,
    stored: Tensor | None = None,
    stored_offsets: Tensor | None = None,
) -> Tensor: ...
def hash_table_contains(
    slots: Tensor,
    keys: Tensor,
    offsets: Tensor | None = None,
    stored: Tensor | None = None,
    stored_offsets: Tensor | None = None,
) -> Tensor: ...
def hash_table_identify(
    slots: Tensor,
    data: Tensor,
    offsets: Tensor | None,
    stored_data: Tensor | None = None,
    stored_offsets: Tensor | None = None,
) -> Tensor: ...
def hash_table_identify_tuples(
    slots: Tensor, keys: Tensor, stored: Tensor | None = None
) -> Tensor: ...
def fingerprint_buckets(
    keys: Tensor, offsets: Tensor | None, needed: Tensor, buckets: int, tuples: bool = False
) -> Tensor: ...
def fingerprint(keys: Tensor, offsets: Tensor | None = None, tuples: bool = False) -> Tensor: ...
def take_strings(
    data: Tensor, offsets: Tensor, rows: Tensor, default: Tensor
) -> tuple[Tensor, Tensor]: ...
def unique(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool, with_inverse: bool = True
) -> tuple[Tensor, Tensor, Tensor]: ...
def isin(elements: Tensor, test_elements: Tensor) -> Tensor: ...
def isin_strings(
    data: Tensor, offsets: Tensor, test_data: Tensor, test_offsets: Tensor
) -> Tensor: ...

# What tables call outside any op.
def new_seed() -> int: ...
def check_strings(name: str, data: Tensor, offsets: Tensor, read_offsets: bool) -> None: ...
def change_table(
    change: int, slots: Tensor, keys: Tensor, values: Tensor | None, seed: int
) -> None: ...
def size_of_table(slots: Tensor) -> int: ...
def distinct(
    keys: Tensor,
    offsets: Tensor | None,
    tuples: bool,
    with_counts: bool,
    ranks: int,
    with_inverse: bool = True,
) -> tuple[Tensor, Tensor, Tensor, list[int] | Tensor]: ...
def add_rows(
    totals: Tensor, values: Tensor, numbers: Tensor, order: Tensor | None, ends: Tensor | None
) -> None: ...

# `means` is Adam's alone, and `betas` counts only with it. No row may come twice.
def update_rows(
    name: str,
    weight: Tensor,
    squares: Tensor,
    means: Tensor | None,
    rows: Tensor,
    gradients: Tensor,
    step_size: float,
    eps: float,
    betas: tuple[float, float],
    maximize: bool,
) -> None: ...

# The identities of flat strings or tuples, and new slots that map each to its first position. It
# is None if the seed gives two different keys one identity.
def index_hashed(
    keys: Tensor, offsets: Tensor | None, seed: int
) -> tuple[Tensor, Tensor] | None: ...

# The index is that of the first unknown id, if it `stops_at_unknown`.
def find_rows(
    slots: Tensor,
    rows: Tensor | None,
    ids: Tensor,
    offsets: Tensor | None,
    tuples: bool,
    identities: Tensor,
    own_rows: int,
    buckets: int,
    totals: Tensor | None = None,
    usage: Tensor | None = None,
    times: Tensor | None = None,
    step: int = 0,
    stops_at_unknown: bool = False,
) -> tuple[Tensor, int]: ...
