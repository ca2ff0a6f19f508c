"""Spreading an embedding over ranks."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from torchmx._ops.shards import is_sharded
from torchmx._torch.compat import is_managed_by_fsdp
from torchmx._torch.modes import outside_graphs

_Layer = TypeVar("_Layer", bound=nn.Module)


@outside_graphs
def shard(layer: _Layer, group: "dist.ProcessGroup | None" = None) -> _Layer:
    """Spread an embedding's ids and rows over the ranks, in place, and return it.

    ``num_embeddings`` counts the rows of all ranks, and ``weight`` becomes a ``DTensor``. The
    layer's calls, their backward passes and its methods are then collectives. Gradients are
    averaged over the ranks, and DDP and ``fully_shard`` leave the layer alone. A distributed
    checkpoint of it loads at any world size, and into an unsharded layer.

    Args:
        layer: A ``HashEmbedding``, ``HashEmbeddingBag`` or ``HashEmbeddingCollection`` that has no
            ids and no optimizer yet. On the meta device, no rank ever allocates the whole.
        group: The ranks that share it. The default is its ``process_group``, or else all of them.
    """
    # The layers import this package, and DTensor takes a second to import.
    from torchmx.distributed._layers.table import spread
    from torchmx.nn._embedding.layer import HashLayer

    if not (isinstance(layer, HashLayer) and hasattr(layer.table, "_store")):
        raise TypeError(
            "shard: layer must be a HashEmbedding, HashEmbeddingBag or HashEmbeddingCollection, "
            f"not a {type(layer).__name__}. For a model, call it on each of those."
        )
    if problem := _obstacle_in(layer):
        raise ValueError(f"shard: this {layer.table.name} {problem}.")
    spread(layer, layer.process_group if group is None else group)
    return layer


def _obstacle_in(layer: Any) -> str | None:
    from torchmx.nn._embedding.hooks import wrappers_of

    store = layer.table._store
    if layer._is_spread:
        return "is sharded already"
    if is_sharded(layer.weight) or is_managed_by_fsdp(layer):
        return "is managed by fully_shard. Call shard first"
    if wrappers_of(store):
        return "is wrapped in DistributedDataParallel. Call shard first"
    if len(layer.table) or store.history.waiting:
        return "has ids already. Shard a new layer, and load this one's state_dict() into it"
    if store.weights.optimizers:
        return "has an optimizer, which would keep the old weight. Make that after shard"
    if "weight" not in layer._parameters or len(store.weights.parameters()) != 1:
        return "has a weight that is parametrized, or a table that serves another weight too"
    if (layer.max_norm, layer.padding_idx, layer.scale_grad_by_freq) != (None, None, False):
        return "has max_norm, padding_idx or scale_grad_by_freq set, which need the whole weight"
    return None
