"""An embedding for raw ids."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from torchmx.nn._embedding.layer import NO_ROW, HashLayer, embed_if_plain
from torchmx.nn._rows import RowTable
from torchmx.tables._keys.queries import in_python, is_untraceable
from torchmx.tables._keys.structure import check_structure, is_structured, map_stored, present_in

# The name under which pickles of format 1 hold the table.
_RowTable = RowTable


# DistributedDataParallel expects sparse gradients only from torch's own two classes.
class HashEmbedding(HashLayer, nn.Embedding):
    """An embedding that gives each raw id a row of its own.

    In training mode, each new id takes the lowest free row, in order of first appearance. An id
    with no row of its own gets one of the shared rows that come after those:
    ``num_embeddings + Fingerprint64(id) % num_oov_buckets``. Those start at zero. In eval mode no
    id is admitted, and the layer can be exported.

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
        padding_id: An id that gives zeros and no gradient, and never takes a row. With a
            ``key_shape``, it is a whole row of integers.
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
        if self.training and (vectors := embed_if_plain(self, ids)) is not None:
            return vectors
        if is_untraceable(ids):
            return cast(Tensor, in_python(self._embed, ids, None))
        if not is_structured(ids):
            return self._embed(ids, None)
        call, tuples = self.table.name, bool(self.table.key_shape)
        self._read(check_structure, call, ids, tuples)
        return map_stored(call, ids, lambda x: self._embed(x, present_in(ids, tuples)), tuples)

    def _embed(self, ids: Any, present: Tensor | None) -> Tensor:
        queries = self._read(self._read_ids, ids)
        rows = self._rows_of(queries, self.training, present, torch.is_grad_enabled())
        if self._padding is None:
            vectors = super().forward(rows)
        elif (stand_in := self._row_for_padding(rows)) is None:
            kept = rows != NO_ROW
            found = super().forward(rows[kept])
            vectors = found.new_zeros(*rows.shape, found.shape[1]).index_put((kept,), found)
        else:
            kept = rows != NO_ROW
            vectors = super().forward(rows.where(kept, stand_in)).masked_fill(~kept[..., None], 0)
        arranged: Tensor = queries.in_rows(self._note_read(rows, vectors))
        return arranged
