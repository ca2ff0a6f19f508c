"""An embedding for raw ids."""

from typing import Any

import torch
from torch import Tensor, nn

from torchmx._arguments import as_count, require_tensor
from torchmx._dtypes import INTEGERS
from torchmx._ops.library import is_exporting
from torchmx.tables import MutableHashTable
from torchmx.tables._structure import is_structured, map_stored
from torchmx.tables.vocabulary import buckets_of

CALL = "HashEmbedding"


class HashEmbedding(nn.Module):
    """An embedding that gives each raw 64-bit id a row of its own.

    In training mode, new ids get the next rows in order of first appearance, while rows last. Any
    other id gets row ``num_embeddings + Fingerprint64(decimal text of id) % num_oov_buckets``.
    A uint64 id counts as the int64 with the same bits. In eval mode the layer can be exported.

    Args:
        num_embeddings: How many ids can have their own row.
        embedding_dim: The length of a row.
        num_oov_buckets: How many rows the other ids share; at least 1.
        sparse: Whether the gradient of ``weight`` is sparse.

    Example:
        >>> layer = HashEmbedding(2, 8)
        >>> ids = torch.tensor([10**15, -3, 10**15, 77])
        >>> layer(ids).shape, layer.rows(ids)
        (torch.Size([4, 8]), tensor([0, 1, 0, 2]))
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        num_oov_buckets: int = 1,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.num_embeddings = as_count(CALL, "num_embeddings", num_embeddings, 0)
        self.embedding_dim = as_count(CALL, "embedding_dim", embedding_dim, 0)
        self.num_oov_buckets = as_count(CALL, "num_oov_buckets", num_oov_buckets, 1)
        self.sparse = sparse
        self.table = MutableHashTable(torch.int64, torch.int64, -1)
        rows = self.num_embeddings + self.num_oov_buckets
        self.weight = nn.Parameter(torch.empty(rows, self.embedding_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the rows of ``weight`` for an integer tensor, dense or jagged."""
        if is_structured(ids):
            return map_stored(CALL, ids, self.forward)
        ids = _as_int64(ids)
        if self.training:
            if is_exporting():
                raise ValueError(f"{CALL}: call eval() before exporting, as training adds ids.")
            self.table._run("hash_table_admit", "admit", ids, self.num_embeddings)
        return nn.functional.embedding(self.rows(ids), self.weight, sparse=self.sparse)

    def rows(self, ids: Tensor) -> Tensor:
        """Return the row of each id, without admitting any."""
        if is_structured(ids):
            return map_stored(CALL, ids, self.rows)
        ids = _as_int64(ids)
        rows: Any
        if is_exporting():
            # Like the weights, the slots become tensors of the program.
            rows = self.table._store.entries.look_up(ids, self.table.default_value)
        else:
            rows = self.table(ids)
        unknown = rows < 0
        others = self.num_embeddings + buckets_of(ids, unknown, self.num_oov_buckets)
        return torch.where(unknown, others, rows)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, num_oov_buckets={self.num_oov_buckets}"
        )


def _as_int64(ids: Tensor) -> Tensor:
    require_tensor(CALL, "ids", ids)
    if ids.dtype not in INTEGERS:
        raise TypeError(f"{CALL}: ids must be integers, not {ids.dtype}.")
    return ids.long()
