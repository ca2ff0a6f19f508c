"""The kernels, on either device. pyx/bindings/kernels.pyx has the code.

A result of `int | None` is the index of the first bad input. Samplers give it only with `check`,
which on a GPU means waiting, and tables only on the CPU.
"""

from collections.abc import Sequence

from torch import Tensor

_Filters = Sequence[Tensor | float | None]

def derive_keys(parents: Tensor, data: Tensor, children: Tensor, split: bool) -> None: ...

# Elementwise. The index is that of an element of `out`.
def elementwise(
    rule: int,
    parameters: tuple[Tensor | float, ...],
    key: Tensor,
    out: Tensor,
    draw_dims: int,
    check: bool,
    must_resolve: bool,
) -> int | None: ...
def rows(
    kernel: str,
    parameters: tuple[Tensor | float, ...],
    key: Tensor,
    out: Tensor,
    draw_dims: int,
    check: bool,
    must_resolve: bool,
) -> int | None: ...
def formula(
    place: int, inputs: Sequence[Tensor | float], options: int, outputs: Sequence[Tensor | None]
) -> None: ...
def parameters_are_coarse(rule: int, values: Sequence[float]) -> bool: ...
def parameters_are_valid(rule: int, values: Sequence[float]) -> bool: ...

# Weights and logits. The index is that of a row.
def multinomial(
    weights: Tensor, key: Tensor, out: Tensor, normalized: bool, check: bool
) -> int | None: ...
def race(weights: Tensor, key: Tensor, out: Tensor, check: bool) -> int | None: ...
def alias(table: Tensor, key: Tensor, out: Tensor) -> None: ...
def categorical(
    logits: Tensor,
    filters: _Filters,
    key: Tensor,
    out: Tensor,
    log_probs: Tensor | None,
    cuts: Tensor | None,
    replacement: bool,
    check: bool,
) -> int | None: ...
def find_cuts(logits: Tensor, filters: _Filters, cuts: Tensor, check: bool) -> int | None: ...
def kept_bitmask(logits: Tensor, filters: _Filters, cuts: Tensor, out: Tensor) -> None: ...
def softmax(
    logits: Tensor,
    filters: _Filters,
    cuts: Tensor | None,
    samples: Tensor | None,
    log_probs: Tensor,
    entropy: Tensor,
    summaries: Tensor,
    pads: bool,
    check: bool,
) -> int | None: ...
def softmax_gradient(
    logits: Tensor,
    filters: _Filters,
    cuts: Tensor | None,
    samples: Tensor | None,
    summaries: Tensor,
    by_log_probs: Tensor,
    by_entropy: Tensor | None,
    out: Tensor,
) -> None: ...
def penalized(
    logits: Tensor,
    history: Tensor,
    penalties: Sequence[Tensor | float],
    places: Tensor,
    values: Tensor,
    check: bool,
) -> int | None: ...

# The bodies of the ops of tables, strings and sets. docs/reference/ops.md describes them.
def hash_table_build(
    keys: Tensor, values: Tensor | None = None, seed: int | None = None
) -> Tensor: ...
def hash_table_lookup(
    slots: Tensor, keys: Tensor, default: Tensor, rows: Tensor | None = None
) -> Tensor: ...
def hash_table_contains(slots: Tensor, keys: Tensor) -> Tensor: ...
def hash_table_identify(
    slots: Tensor,
    data: Tensor,
    offsets: Tensor,
    stored_data: Tensor | None = None,
    stored_offsets: Tensor | None = None,
) -> Tensor: ...
def hash_table_identify_tuples(
    slots: Tensor, keys: Tensor, stored: Tensor | None = None
) -> Tensor: ...
def fingerprint_buckets(
    keys: Tensor, offsets: Tensor | None, needed: Tensor, buckets: int, tuples: bool = False
) -> Tensor: ...
def take_strings(
    data: Tensor, offsets: Tensor, rows: Tensor, default: Tensor
) -> tuple[Tensor, Tensor]: ...
def unique(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool
) -> tuple[Tensor, Tensor, Tensor]: ...
def isin(elements: Tensor, test_elements: Tensor) -> Tensor: ...
def isin_strings(
    data: Tensor, offsets: Tensor, test_data: Tensor, test_offsets: Tensor
) -> Tensor: ...

# What tables call outside any op.
def new_seed() -> int: ...
def check_strings(call: str, data: Tensor, offsets: Tensor, read_offsets: bool) -> None: ...
def change_table(
    change: int, slots: Tensor, keys: Tensor, values: Tensor | None, seed: int
) -> None: ...
def distinct(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool, ranks: int
) -> tuple[Tensor, Tensor, Tensor, list[int]]: ...
def add_rows(
    totals: Tensor, values: Tensor, numbers: Tensor, order: Tensor | None, ends: Tensor | None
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
    out: Tensor,
    totals: Tensor | None = None,
    usage: Tensor | None = None,
    times: Tensor | None = None,
    step: int = 0,
    stops_at_unknown: bool = False,
) -> int | None: ...
