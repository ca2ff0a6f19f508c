"""What a `HashEmbedding` does with ids, in plain Python."""

import collections
import math


class EmbeddingModel:
    def __init__(self, size, min_count=1):
        self.size, self.min_count = size, min_count
        self.rows, self.uses, self.last_step = {}, {}, {}
        self.waiting = {}  # The one seen longest ago is first.
        self.steps = self.admitted = self.oov = 0

    def call(self, ids):
        """Each id's own row, or None."""
        free = collections.deque(sorted(set(range(self.size)) - set(self.rows.values())))
        for key, times in collections.Counter(ids).items():
            if key not in self.rows:
                count = min(self.waiting.pop(key, 0) + times, self.min_count)
                if count == self.min_count and free:
                    self.rows[key], self.uses[key] = free.popleft(), 0
                    self.admitted += 1
                elif self.min_count > 1:
                    self.waiting[key] = count
            if key in self.rows:
                self.uses[key] += times
                self.last_step[key] = self.steps
            else:
                self.oov += times
        kept = max(self.size, 1024)
        if len(self.waiting) > 2 * kept:
            self.waiting = dict(list(self.waiting.items())[-kept:])
        return [self.rows.get(key) for key in ids]

    def evict(self, ids):
        """The freed rows."""
        return sorted(self.rows.pop(key) for key in set(ids) if key in self.rows)

    def step(self, free, policy):
        def score(key):
            parts = self.last_step[key], self.uses[key]
            return *(parts if policy == "lru" else parts[::-1]), self.rows[key]

        self.steps += 1
        count = len(self.rows) + math.ceil(round(free * self.size, 6)) - self.size
        return self.evict(sorted(self.rows, key=score)[: max(count, 0)])

    def stats(self):
        used = len(self.rows)
        counts = {"admitted": self.admitted, "evicted": self.admitted - used, "oov": self.oov}
        return {"rows_in_use": used, **counts}


def bookkeeping_bytes(layer):
    """What a real layer holds for the sake of eviction."""
    store = layer.table._store
    held = [store.history.usage, *store._numbering.tensors()]
    return sum(x.untyped_storage().nbytes() for x in held)
