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

# Tables. The index is that of a key which shows the table or its own offsets to be damaged. On a
# GPU such a key is absent.
def change_table(
    change: int, slots: Tensor, keys: Tensor, values: Tensor | None, seed: int
) -> None: ...
def look_up(
    slots: Tensor, keys: Tensor, default: Tensor | None, rows: Tensor | None, out: Tensor
) -> int | None: ...
def identify(
    slots: Tensor,
    data: Tensor,
    offsets: Tensor | None,
    stored_data: Tensor | None,
    stored_offsets: Tensor | None,
    out: Tensor,
) -> int | None: ...
def assign_buckets(
    keys: Tensor, offsets: Tensor | None, tuples: bool, needed: Tensor, buckets: int, out: Tensor
) -> int | None: ...
def copy_strings(
    source: Tensor, default: Tensor, starts: Tensor, offsets: Tensor, out: Tensor
) -> None: ...
def add_rows(
    totals: Tensor, values: Tensor, numbers: Tensor, order: Tensor | None, ends: Tensor | None
) -> None: ...

# The index is that of a key which shares its identity with another.
def distinct(
    keys: Tensor,
    offsets: Tensor | None,
    tuples: bool,
    seed: int,
    sizes: Tensor,
    inverse: Tensor,
    index: Tensor,
    counts: Tensor | None,
) -> int | None: ...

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
