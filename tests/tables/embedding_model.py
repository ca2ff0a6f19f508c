"""What a `HashEmbedding` of width 1 does with ids and their vectors, in plain Python."""

import collections
import math

LEARNING_RATE, MOMENTUM = 0.125, 0.5
DECAY, EPS = 0.75, 0.01  # For Adam's second moment, and under both adaptive steps.


class Row:
    def __init__(self, vector=0.0):
        self.vector, self.gradient = vector, 0.0
        self.momentum = collections.defaultdict(float)  # In each optimizer.
        self.squares = collections.defaultdict(float)
        self.is_abandoned = self.is_touched = False


# Each gives the direction of a row's step, for an optimizer that has made `steps` before.


def sgd(row, optimizer, steps):
    row.momentum[optimizer] = MOMENTUM * row.momentum[optimizer] + row.gradient
    return row.momentum[optimizer]


def adagrad(row, optimizer, steps):
    row.squares[optimizer] += row.gradient**2
    return row.gradient / (math.sqrt(row.squares[optimizer]) + EPS)


def sparse_adam(row, optimizer, steps):
    if not row.is_touched:
        return 0
    row.momentum[optimizer] = MOMENTUM * row.momentum[optimizer] + (1 - MOMENTUM) * row.gradient
    row.squares[optimizer] = DECAY * row.squares[optimizer] + (1 - DECAY) * row.gradient**2
    correction = math.sqrt(1 - DECAY ** (steps + 1)) / (1 - MOMENTUM ** (steps + 1))
    return correction * row.momentum[optimizer] / (math.sqrt(row.squares[optimizer]) + EPS)


class EmbeddingModel:
    """A row that starts anew gets the vector 0, as with `std=0`. There is one OOV row, the last."""

    def __init__(self, size, min_count=1, policy=None, free=0, vectors=None):
        self.size, self.min_count, self.policy, self.free = size, min_count, policy, free
        self.weight = [Row(x) for x in vectors or [0.0] * (size + 1)]
        self.rows, self.uses, self.last_step = {}, {}, {}
        self.waiting = {}  # The one seen longest ago is first.
        self.samples = {}  # For each id, its vector at each update of the average.
        self.pending = []  # The rows of each pass that awaits its backward pass.
        self.steps = self.admitted = self.oov = 0
        self.steps_of = collections.Counter()  # For each optimizer.
        self.is_in_step = False

    def find(self, ids):
        return [self.rows.get(key, self.size) for key in ids]

    def call(self, ids, learns=True):
        """The row of each id."""
        counts = collections.Counter(ids)
        seen = {
            key: min(self.waiting.pop(key, 0) + times, self.min_count)
            for key, times in counts.items()
            if key not in self.rows
        }
        ready = [key for key in seen if seen[key] == self.min_count]
        free = sorted(set(range(self.size)) - {*self.rows.values(), *self.pending_rows()})
        free = free[: len(ready)]
        if learns:
            free += self.evict(self._least_used(len(ready) - len(free), ids))
        for key, row in zip(ready, free, strict=False):
            if self.weight[row].is_abandoned:
                self.weight[row] = Row()
            self._give(key, row, 0, 0)
        if self.min_count > 1:
            self.waiting |= {key: count for key, count in seen.items() if key not in self.rows}
        for key, times in counts.items():
            if key not in self.rows:
                self.oov += times
            elif learns:
                self.uses[key], self.last_step[key] = self.uses[key] + times, self.steps
        kept = max(self.size, 1024)
        if len(self.waiting) > 2 * kept:
            self.waiting = dict(list(self.waiting.items())[-kept:])
        self.is_in_step |= learns
        return self.find(ids)

    def _give(self, key, row, uses, step):
        self.admitted += key not in self.rows
        self.rows[key], self.uses[key], self.last_step[key], self.samples[key] = row, uses, step, []
        self.weight[row].is_abandoned = False

    def _least_used(self, count, spared=()):
        def score(key):
            parts = self.last_step[key], self.uses[key]
            return *(parts if self.policy == "lru" else parts[::-1]), self.rows[key]

        def may_go(key):
            is_in_use = self.uses[key] and self.last_step[key] == self.steps
            return not (is_in_use or key in spared or self.rows[key] in self.pending_rows())

        return sorted(filter(may_go, self.rows), key=score)[: max(count, 0) * bool(self.policy)]

    def pending_rows(self):
        return {row for rows in self.pending for row in rows}

    def evict(self, ids):
        """The freed rows."""
        freed = sorted(self.rows.pop(key) for key in set(ids) if key in self.rows)
        for row in freed:
            self.weight[row] = Row()
            self.weight[row].is_abandoned = bool(self.pending_rows().intersection(freed))
        return freed

    def remove(self, ids):
        for key in set(ids) & set(self.rows):
            self.weight[self.rows.pop(key)].is_abandoned = True

    def insert(self, key, row):
        if self.rows.get(key) != row:
            if key in self.rows:
                self.weight[self.rows[key]].is_abandoned = True
            self._give(key, row, 1, self.steps)

    def backward(self, rows, factor):
        for row in rows:
            self.weight[row].gradient += factor
            self.weight[row].is_touched = True

    def step(self, optimizer, rule=sgd):
        for row in self.weight:
            row.vector -= LEARNING_RATE * rule(row, optimizer, self.steps_of[optimizer])
            row.gradient, row.is_touched = 0.0, False
        self.steps_of[optimizer] += 1
        if self.is_in_step:
            if self.admitted > self.size:
                wanted = math.ceil(round(self.free * self.size, 6))
                self.evict(self._least_used(len(self.rows) + wanted - self.size))
            self.steps, self.is_in_step = self.steps + 1, False

    def grow(self, vectors):
        self.weight[-1:-1] = map(Row, vectors)
        self.size += len(vectors)

    def update_average(self):
        for key, row in self.rows.items():
            self.samples[key].append(self.weight[row].vector)

    def stats(self):
        used = len(self.rows)
        counts = {"admitted": self.admitted, "evicted": self.admitted - used, "oov": self.oov}
        return {"rows_in_use": used, **counts}


def bookkeeping_bytes(layer):
    """What a real layer holds for the sake of eviction."""
    store = layer.table._store
    allocator = store._allocator
    buckets = allocator._gaps._buckets + allocator._owned._buckets
    held = [store.history.usage, store.history.unreset, allocator._identities]
    held += [piece for bucket in buckets for piece in bucket.pieces]
    return sum(x.untyped_storage().nbytes() for x in held if x is not None)
