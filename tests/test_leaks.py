"""A long loop of calls, failing ones included, keeps no native memory and no Python object."""

import copy
import ctypes
import gc
import pickle
import sys

import pytest
import torch

import torchmx as mx

pytestmark = pytest.mark.memory

LIBC = ctypes.CDLL(None)
WORDS = ["a", "naïve", "a rather long token", b"\xff"]


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in [*"abcd", "mapped", *"fg", "used", *"ij"]]


def held():
    """The bytes that malloc has given out, and Python's small blocks."""
    sys._clear_type_cache()  # It keeps thousands of names.
    gc.collect()
    LIBC.mallinfo2.restype = Mallinfo
    info = LIBC.mallinfo2()
    return info.mapped + info.used, sys.getallocatedblocks()


def leaks(call, rounds):
    """Whether one of them grows with every round. A cache fills once, so it gets five tries."""
    gc.freeze()  # Else each collection would walk all of torch.
    try:
        after = held()
        for _ in range(5):
            for _ in range(rounds):
                call()
            before, after = after, held()
            # The smallest leak is 32 bytes, or one block.
            if after[0] - before[0] < 16 * rounds and after[1] - before[1] < rounds / 2:
                return False
        return True
    finally:
        gc.unfreeze()


def values(*shape, last=0.5):
    """New in each call, so that a reference too many keeps something alive."""
    tensor = torch.full(shape, 0.5)
    tensor.view(-1)[-1] = last
    return tensor


SAMPLERS = {
    "poisson": lambda last: mx.sample_poisson(values(300, last=last) * 40),
    "poisson, many draws": lambda last: mx.sample_poisson(values(2, last=last), 5000),
    "gamma": lambda last: mx.sample_gamma(values(30, last=last).requires_grad_(), 2)[0].backward(),
    "binomial": lambda last: mx.sample_binomial(900, values(300, last=last)),
    "dirichlet": lambda last: mx.sample_dirichlet(values(2, 3000, last=last)),
    "counts": lambda last: mx.sample_counts(99, values(2, 3000, last=last)),
    "bernoulli": lambda last: mx.sample_bernoulli(values(300, last=last)),
    "integers": lambda last: mx.sample_integers(0, (values(300, last=last) * 9).long()),
    "truncated normal": lambda last: mx.sample_truncated_normal(
        0, values(30, last=last).requires_grad_(), -1, 1
    )[0].backward(),
    "dropout": lambda last: mx.dropout(values(9, 9).requires_grad_().T, last)[0, 0].backward(),
    "permutation": lambda last: mx.permutation(2000, index=(values(9, last=last) * 3000).long()),
    "segments": lambda last: mx.sample_segments(torch.tensor([0, 9, 99]), 5, values(99, last=last)),
    "count model": lambda last: (
        mx.distributions.NegativeBinomial(3, values(9, last=last).requires_grad_(), None, True)
        .log_prob(torch.ones(9))[0]
        .backward()
    ),
    "short rows": lambda last: mx.sample_multinomial(values(40, 2, last=last), get_prob=True),
    "long rows": lambda last: mx.sample_multinomial(values(2, 3000, last=last).half(), 3),
    "one long row": lambda last: mx.sample_multinomial(values(70000, last=last)),
    "many draws": lambda last: mx.sample_multinomial(values(2, 300, last=last), 5000),
    "logits": lambda last: mx.sample_categorical(values(2, 3000, last=last), 2, True),
    "filters": lambda last: mx.sample_categorical(values(2, 900, last=last), top_k=99, top_p=0.5),
    "scores": lambda last: mx.categorical_log_softmax(
        values(2, 900, last=last).requires_grad_(), top_k=9
    )[0, 0].backward(),
    "kept set": lambda last: mx.categorical_bitmask(values(2, 900, last=last), top_p=0.5),
    "penalties": lambda last: mx.penalize_(
        values(2, 9), values(2, 900).long(), presence=values(2, last=last)
    ),
    "no replacement": lambda last: mx.multinomial(values(2, 900, last=last), 20),
    "alias": lambda last: mx.AliasSampler(values(30, last=last)).sample(9),
    "keys": lambda last: mx.random.split(mx.random.key(1), 3 if last > 0 else -1),
}


def static_table(last):
    table = mx.HashTable(mx.TensorInitializer([*range(99), 0], [0] * 99 + [int(last != 0.5)]), -1)
    pickle.loads(pickle.dumps(table))(torch.arange(200))


def string_table(last):
    words = [word * 2 for word in WORDS]
    table = mx.VocabularyTable(mx.TensorInitializer(words, range(4)), 5)
    table(mx.Strings([*words, "other" if last > 0 else last]).tolist())


def mutable_table(last):
    table = mx.MutableHashTable(str, str, "")
    table.insert(WORDS, WORDS)
    table.remove(WORDS[:1])
    table.load_state_dict(copy.deepcopy(table.state_dict()) if last > 0 else {})


CALLS = SAMPLERS | {call.__name__: call for call in (static_table, string_table, mutable_table)}


@pytest.fixture(params=[60, pytest.param(5000, marks=pytest.mark.long)])
def rounds(request):
    return request.param


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_nothing_whether_it_succeeds_or_fails(name, rounds):
    def both():
        CALLS[name](0.5)
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            CALLS[name](torch.nan)

    assert not leaks(both, rounds)


def test_a_table_under_churn_keeps_nothing(rounds):
    table = mx.MutableHashTable(torch.int64, torch.int64, -1)

    def churn():
        keys = torch.randint(2**62, (50,))
        table.insert(keys, keys)
        table.remove(keys)

    assert not leaks(churn, rounds)


def test_the_smallest_leaks_are_seen():
    assert leaks(lambda: LIBC.malloc(1), 60)
    assert leaks(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(object())), 60)
