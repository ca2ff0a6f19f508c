"""Tables that span the ranks of a ``torch.distributed`` group."""

from torchmx.distributed.table import ShardedHashTable

__all__ = ["ShardedHashTable"]
