"""An embedding for raw ids."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from torchmx.distributed._replicas import CALL
from torchmx.nn._embedding.ids import read_ids
from torchmx.nn._embedding.layer import NO_ROW, HashLayer, plain_rows
from torchmx.nn._rows import RowTable
from torchmx.tables._keys.queries import in_python, is_untraceable
from torchmx.tables._keys.structure import check_structure, is_structured, map_stored, present_in

# The name under which pickles hold the table.
_RowTable = RowTable


# DistributedDataParallel expects sparse gradients only from torch's own two classes.
class HashEmbedding(HashLayer, nn.Embedding):
    """An embedding that gives each raw id a row of its own.

    In training mode, each new id takes the lowest free row, in order of first appearance. An id
    with no row of its own gets one of the shared rows that come after those:
    ``num_embeddings + Fingerprint64(id) % num_oov_buckets``. In eval mode no id is admitted, and
    the layer can be exported.

    Args:
        num_embeddings: How many ids can have their own row.
        embedding_dim: The length of a row.
        num_oov_buckets: How many rows the other ids share; at least 1.
        sparse: Whether the gradient of ``weight`` is sparse.
        process_group: The ranks that train replicas of this layer. In training mode a call is then
            a collective, which admits the ids of all ranks in rank order. With several ranks,
            training needs a group.
        key_dtype: ``str``, or ``torch.int64`` for integers of any dtype. A uint64 id counts as the
            int64 with the same bits.
        key_shape: With ``(d,)``, each row of ``d`` integers along the last dimension is one id.
        min_count: How often an id must be seen in training before it gets a row; up to 2^20.
        padding_id: An id that gives zeros and no gradient, and never takes a row.
        device: Of the weight and the ids.
        dtype: Of the weight.

    Example:
        >>> layer = HashEmbedding(3, 8, min_count=2)
        >>> ids = [10**15, -3, 10**15, 77]
        >>> layer(ids).shape, layer.rows(ids)
        (torch.Size([4, 8]), tensor([0, 3, 0, 3]))
    """

    def forward(self, ids: Any) -> Tensor:
        """Return a vector for each id of a dense or jagged tensor, ``Strings``, column or list.

        Ragged lists give a jagged tensor. A null gets the first shared row, and is not admitted.
        """
        rows = plain_rows(self, ids) if self.training else None
        if rows is not None:
            if self.max_norm is None and self.padding_idx is None:  # It saves a tenth of the call.
                return torch.embedding(self.weight, rows, -1, self.scale_grad_by_freq, self.sparse)
            return super().forward(rows)
        if is_untraceable(ids):
            return cast(Tensor, in_python(self._embed, ids, None))
        if not is_structured(ids):
            return self._embed(ids, None)
        tuples = bool(self.table.key_shape)
        self._read(check_structure, CALL, ids, tuples)
        return map_stored(CALL, ids, lambda x: self._embed(x, present_in(ids, tuples)), tuples)

    def _embed(self, ids: Any, present: Tensor | None) -> Tensor:
        table = self.table
        queries = self._read(read_ids, ids, table._key_type, table._device)
        rows = self._rows_of(queries, self.training, present)
        if self._padding is None:
            vectors = super().forward(rows)
        elif (stand_in := self._row_for_padding(rows)) is None:
            kept = rows != NO_ROW
            found = super().forward(rows[kept])
            vectors = found.new_zeros(*rows.shape, found.shape[1]).index_put((kept,), found)
        else:
            kept = rows != NO_ROW
            vectors = super().forward(rows.where(kept, stand_in)).masked_fill(~kept[..., None], 0)
        arranged: Tensor = queries.in_rows(vectors)
        return arranged
