"""Whichever line of a change is interrupted or forked at, it happens entirely or not at all."""

import collections
import itertools
import os
import re
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

import torchmx as mx
from tests.tables.marks import slow_except
from torchmx.tables._storage import store as _store

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are taken")

PACKAGE = str(Path(mx.__file__).parent)
KINDS = {
    "numbers": (torch.int64, torch.int64, -1, lambda n: n, lambda n: n),
    "vectors": (torch.int64, torch.int64, [0, 0], lambda n: n, lambda n: [n, -n]),
    "strings": (str, str, "?", lambda n: f"key {n}", lambda n: "é" * (n % 300)),
}


def contents(table):
    return dict(zip(*(column.tolist() for column in table.export()), strict=True))


class TableChange:
    """A change to a table, and the entries that a dict has before and after it."""

    def __init__(self, kind, method, reserve):
        *self.types, key_of, value_of = KINDS[kind]
        self.method, self.reserve = method, reserve
        self.before = {key_of(n): value_of(n) for n in range(100)}
        self.new = {key_of(n): value_of(n + 1) for n in range(90, 130)}
        self.later = {key_of(n): value_of(n + 2) for n in range(120, 400)}
        self.gone = [key_of(n) for n in range(5, 105)]
        self.after = {
            "insert": self.before | self.new,
            "remove": {key: self.before[key] for key in self.before.keys() - self.gone},
            "reserve": self.before,
            "clear": {},
            "load": self.new,
        }[method]
        self.state = self.filled(self.new).state_dict()

    def filled(self, entries):
        table = mx.MutableHashTable(*self.types)
        table.reserve(self.reserve)
        table.insert(list(entries), list(entries.values()))
        return table

    def make(self):
        table = self.filled(self.before)
        self.slots, self.revision = table._store.entries.slots.clone(), table._revision
        return table

    def is_untouched(self, table):
        return table._revision is self.revision and self.slots.equal(table._store.entries.slots)

    def change(self, table):
        arguments = {
            "insert": (list(self.new), list(self.new.values())),
            "remove": (self.gone,),
            "reserve": (999,),
            "clear": (),
            "load": (self.state,),
        }[self.method]
        getattr(table, self.method.replace("load", "load_state_dict"))(*arguments)

    def check(self, table):
        """Returns whether the change was made."""
        count, found = len(table), contents(table)
        assert found in (self.before, self.after)
        assert count == table.size() == len(found)
        assert table._store._counts == _store._counts_of(table._store.entries)
        table.insert(list(self.later), list(self.later.values()))
        assert contents(table) == found | self.later
        return found == self.after


class LayerChange:
    """`look` gives all that the module holds. An undisturbed change shows what to expect."""

    def __init__(self, make, change, look):
        self.make, self.change, self.look = make, change, look
        module = make()
        change(module)
        self.before, self.after = look(make()), look(module)
        assert self.before != self.after

    def is_untouched(self, module):
        return False

    def check(self, module):
        found = self.look(module)
        assert found in (self.before, self.after)
        return found == self.after


def embedding(ids=(5, 6, 7), weight=0):
    layer = mx.nn.HashEmbedding(30, 1).requires_grad_(False)
    layer.weight.fill_(weight)
    layer.table.reserve(30)
    layer(torch.tensor(ids))
    return layer


def with_a_free_row():
    layer = embedding()
    layer.table.remove([5])
    return layer


def look_at_embedding(layer):
    held = contents(layer.table), layer.weight.tolist()
    layer(torch.arange(100, 140))
    assert sorted(contents(layer.table).values()) == list(range(30))
    return held


def static(keys=(1, 2), **options):
    return mx.HashTable(mx.TensorInitializer(keys, keys), 0, **options)


def look_at_static(table):
    if not len(table):
        return table.default_value.device, {}
    queries = torch.arange(4, device=table.default_value.device)
    return queries.device, table(queries).tolist() if queries.is_cpu else None


def loading(other):
    state = other.state_dict()
    return lambda module: module.load_state_dict(state)


def vocabulary(words=("a", "b")):
    return mx.nn.StringLookup(words, mask_token="")


def look_at_vocabulary(layer):
    return layer.get_vocabulary(), layer.vocabulary_size(), layer(["a", "z"]).tolist()


def admit(layer):
    layer(torch.tensor([9, 6, 8, 9]))


def evicting():
    """Full, with a waiting id and Adam's state."""
    layer = mx.nn.HashEmbedding(4, 1, min_count=2, key_dtype=str)
    layer.weight.data.fill_(1)
    layer.optimizer = torch.optim.Adam(layer.parameters(), lr=0)
    layer(list("aabbbccz")).sum().backward()
    layer.optimizer.step()
    layer.auto_evict(layer.optimizer, free=0.5)
    layer(list("yy")), layer.optimizer.step()
    layer.table._store.history.admitted += 9  # As if more ids had come than there are rows.
    layer.end_step = layer.table._store.end_step
    layer(["a"])
    return layer


def look_at_evicting(layer):
    moments = layer.optimizer.state[layer.weight]["exp_avg"].tolist()
    held = [x.tolist() for x in layer.state_dict().values()], moments, layer.num_embeddings
    layer.end_step()
    layer(list("uuvvwwxxttss"))
    assert sorted(contents(layer.table).values()) == list(range(layer.num_embeddings))
    return held


LAYER_CHANGES = {
    "count and admit": lambda: (evicting, lambda x: x(list("zaq")), look_at_evicting),
    "evict and admit": lambda: (evicting, lambda x: x(list("zqq")), look_at_evicting),
    "move an id": lambda: (embedding, lambda x: x.table.insert([5, 9], [8, 0]), look_at_embedding),
    "count": lambda: (evicting, lambda x: x(list("aq")), look_at_evicting),
    "evict": lambda: (evicting, lambda x: x.evict(["b"], x.optimizer), look_at_evicting),
    "end a step": lambda: (evicting, lambda x: x.end_step(), look_at_evicting),
    "resize": lambda: (evicting, lambda x: x.resize(6, x.optimizer), look_at_evicting),
    "admit": lambda: (embedding, admit, look_at_embedding),
    "admit to a free row": lambda: (with_a_free_row, admit, look_at_embedding),
    "load an embedding": lambda: (embedding, loading(embedding([8], 1)), look_at_embedding),
    "adapt": lambda: (vocabulary, lambda layer: layer.adapt(["z"]), look_at_vocabulary),
    "load a vocabulary": lambda: (vocabulary, loading(vocabulary(["z"])), look_at_vocabulary),
    "load a table": lambda: (static, loading(static([3])), look_at_static),
    "initialize": lambda: (
        lambda: static(initialize=False),
        mx.HashTable.initialize,
        look_at_static,
    ),
    "move": lambda: (static, lambda table: table.to("meta"), look_at_static),
    "load a sampler": lambda: (
        lambda: mx.AliasSampler([1]),
        loading(mx.AliasSampler([0, 1])),
        lambda sampler: int(sampler.sample()),
    ),
}
# With room reserved the slots change in place, and without it they are replaced.
TABLE_CHANGES = [
    *itertools.product(KINDS, ["insert", "remove"], [0, 200]),
    *itertools.product(["numbers", "strings"], ["reserve", "clear", "load"], [0]),
]
CHANGES = [*LAYER_CHANGES, *TABLE_CHANGES]


def change_named(name):
    return LayerChange(*LAYER_CHANGES[name]()) if isinstance(name, str) else TableChange(*name)


def traced(call, at_line):
    """Make a call, and call `at_line(place)` before each line of torchmx that it executes."""
    visits = collections.Counter()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            visits[line] += 1
            at_line((*line, visits[line]))
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)


def places_in(change):
    """The first and the last visit to each line."""
    module, places = change.make(), []
    traced(lambda: change.change(module), places.append)
    last = {place[:2]: place[2] for place in places}
    if isinstance(change, LayerChange):  # The tables' own cases go through these.
        places = [x for x in places if not re.search(r"/(_keys|_ops|arrays|_backend)/", x[0])]
    return [place for place in places if place[2] in (1, last[place[:2]])]


@pytest.mark.parametrize(
    "name",
    slow_except(CHANGES, "load a table", ("numbers", "insert", 0), ("vectors", "remove", 200)),
    ids=str,
)
def test_an_exception_at_any_line(name):
    change, interrupted = change_named(name), 0
    module = change.make()
    for place, kind in itertools.product(places_in(change), [KeyboardInterrupt, MemoryError]):

        def interrupt(here, place=place, kind=kind):
            if here == place:
                raise kind

        try:
            traced(lambda module=module: change.change(module), interrupt)
        except kind:
            interrupted += 1
            if change.is_untouched(module):
                continue  # It serves again, and is checked in full once it has changed.
            change.check(module)
        else:  # Tidying up after a change may do without memory.
            assert change.check(module), place
        module = change.make()
    assert interrupted > 10


def passes_in_a_child(check):
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # A hang is a failure.
            torch.set_num_threads(1)  # As a DataLoader does: torch's pool does not survive a fork.
            check()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "name",
    slow_except(
        ["admit", "initialize", ("vectors", "insert", 200), ("numbers", "remove", 0)], "initialize"
    ),
    ids=str,
)
def test_a_fork_while_another_thread_is_at_any_line(name):
    change = change_named(name)
    module, paused, resumed = change.make(), threading.Semaphore(0), threading.Semaphore(0)
    places = []

    def pause(place):
        if Path(place[0]).name in ("store.py", "sharing.py", "numbering.py") and place[2] == 1:
            places.append(place)
            paused.release()
            resumed.acquire()

    def work():
        traced(lambda: change.change(module), pause)
        places.append(None)
        paused.release()

    threading.Thread(target=work, daemon=True).start()
    while paused.acquire(timeout=60) and places[-1]:
        assert passes_in_a_child(lambda: (change.check(module), module.state_dict())), places[-1]
        resumed.release()
    assert len(places) > 3 and change.check(module)


@pytest.mark.slow
def test_a_fork_waits_for_a_kernel_that_is_changing_the_slots():
    table, keys = mx.MutableHashTable(torch.int64, torch.int64, -1), torch.arange(10**6)
    table.reserve(2 * len(keys))
    stop = threading.Event()

    def churn():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            table.insert(keys, torch.tensor(number).expand(len(keys)))

    def check():
        found = table(keys)
        assert found.min() == found.max() and len(table) == len(keys) * bool(found[0] >= 0)

    (thread := threading.Thread(target=churn)).start()
    try:
        assert all(passes_in_a_child(check) for _ in range(8))
    finally:
        stop.set()
        thread.join()
