"""Dropout as a layer."""

from torch import Tensor, nn

from torchmx.training import dropout


class Dropout(nn.Dropout):
    """:class:`torch.nn.Dropout` by :func:`torchmx.dropout`, which takes a key and keeps no mask.

    Example:
        >>> import torch, torchmx
        >>> keys = torchmx.random.keys([501, 502])  # One for each example.
        >>> layer, x = Dropout(0.5), torch.ones(2, 8)
        >>> torch.equal(layer(x, keys)[1], layer(x[1], keys[1]))
        True
    """

    def forward(self, input: Tensor, key: Tensor | None = None) -> Tensor:
        """``key`` may be given for each leading index of ``input``."""
        return dropout(input, self.p, self.training, self.inplace, key=key)
