"""An embedding for raw ids."""

import numbers
from typing import Any, cast

import torch
from torch import Tensor, nn

from torchmx.nn._embedding.ids import needs_no_reading
from torchmx.nn._embedding.layer import NO_ROW, HashLayer
from torchmx.tables._keys.queries import in_python, is_untraceable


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
        sparse: Whether the gradient of ``weight`` is sparse, with one row for each distinct id of a
            call. The optimizers of ``torchmx.optim`` are made for it.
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

    def forward(self, ids: Any, pad: float | None = None) -> Tensor:
        """Return a vector for each id of a dense or jagged tensor, ``Strings``, column or list.

        A null gets the first shared row, and is not admitted. Ragged lists give a jagged tensor.
        With ``pad`` they give a dense one, whose short rows are filled up with that number.
        """
        if (self.sparse or self._is_spread) and self._leaves_the_graph():
            from torchmx._torch.trace_time import call_layer

            return cast(Tensor, call_layer(HashEmbedding.forward, self, ids, pad))
        if needs_no_reading(ids, self._modules["table"]):
            return self._embed(self._rows(ids, True, None))
        if is_untraceable(ids):
            return cast(Tensor, in_python(HashEmbedding.forward, self, ids, pad))
        if pad is None:
            return self._map_rows(ids, True, self._embed)
        if not isinstance(pad, numbers.Real):
            raise TypeError(
                f"{self.table.name}: pad fills vectors, so it is a number, not {pad!r}."
            )
        filler = torch.full((), NO_ROW - 1, device=self.table._device)
        rows = self._map_rows(ids, True, pad=filler)
        vectors = self._embed(rows.clamp(min=NO_ROW), has_gaps=True)
        return vectors.masked_fill((rows == filler)[..., None], pad)

    def _embed(self, rows: Tensor, has_gaps: bool = False) -> Tensor:
        """With `has_gaps` or a `padding_id`, some of the rows may be `NO_ROW`, which gives 0."""
        if self._padding is None and not has_gaps:
            return self._note_read(rows, self._vectors(rows), not self.sparse)
        kept = rows != NO_ROW
        if (stand_in := self._row_for_padding(rows)) is None:
            found = self._vectors(rows[kept])
            vectors = found.new_zeros(*rows.shape, found.shape[1]).index_put((kept,), found)
        else:
            vectors = self._vectors(rows.where(kept, stand_in)).masked_fill(~kept[..., None], 0)
        return self._note_read(rows, vectors)
