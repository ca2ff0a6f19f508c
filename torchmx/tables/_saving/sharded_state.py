"""The stored form of a sharded table, which docs/internals/formats.md describes.

It has PARTS parts however many ranks there are, so that a loading rank can name its share before it
has seen the checkpoint. Each is the state of a table, alone in a tuple:
torch.distributed.checkpoint takes a tuple as one object of any size.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torchmx._state.packed_state import check_version, checksum_in
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, Schema
from torchmx.tables._saving.state import from_state, to_state

FORMAT_VERSION = 1
PARTS = 256


def to_parts(schema: Schema, pair: Pair, numbers: Sequence[int]) -> dict[str, tuple[Tensor]]:
    """Deal entries evenly to these parts, on the CPU: a loading rank may lack this one's GPU.

    They are sorted, so that equal tables in two groups give equal parts, of which either is saved.
    """
    shares = schema.key_kind.ascending_order(pair[0]).tensor_split(max(len(numbers), 1))
    return {
        str(number): (to_state(schema, columns.take_pair(pair, rows), rows.device).cpu(),)
        for number, rows in zip(numbers, shares, strict=False)
    }


def from_parts(
    call: str, state: Mapping[str, Any], schema: Schema, numbers: Sequence[int]
) -> list[Pair]:
    """The entries of each of these parts, in the state's own memory."""
    version, sums, parts = (state.get(name) for name in ("format_version", "checksums", "parts"))
    check_version(call, version, FORMAT_VERSION)
    if not (isinstance(sums, list) and len(sums) == PARTS and isinstance(parts, Mapping)):
        raise ValueError(f"{call}: the state is damaged: it needs parts and {PARTS} checksums.")
    pairs = []
    for number in numbers:
        part: Any = parts.get(str(number))
        if not (isinstance(part, tuple) and len(part) == 1):
            raise ValueError(
                f"{call}: the state lacks part {number} of a sharded table: a rank's state_dict() "
                "holds only its own share. Save and load it with torch.distributed.checkpoint, "
                "whose dcp_to_torch_save joins the shares."
            )
        pair = from_state(f"{call}: part {number}", part[0], schema)
        if pair is None or checksum_in(part[0]) != sums[number]:
            raise ValueError(
                f"{call}: part {number} is damaged, or from another save than the rest, as when a "
                "save over an earlier checkpoint is cut short. Give each save a new folder."
            )
        pairs.append(pair)
    return pairs
