"""Tables and embeddings that span the ranks of a ``torch.distributed`` group."""

from torchmx.distributed.embedding import shard
from torchmx.distributed.table import ShardedHashTable

__all__ = ["ShardedHashTable", "shard"]
