"""torch has few CUDA kernels for uint16, uint32 and uint64, so torchmx only moves such tensors."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchmx as mx

BARE = (torch.uint16, torch.uint32, torch.uint64)
# These allocate, fill, copy or convert, which every device can do.
MOVES = {
    *("empty", "new_empty", "new_zeros", "full", "fill_", "_local_scalar_dense"),
    *("clone", "copy_", "_to_copy", "cat", "broadcast_tensors"),
}


class OnlyMoves(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torchmx":
            with self:  # Our ops call some of torch's.
                keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
                return op.redispatch(keys, *args, **kwargs or {})
        if op.namespace == "aten" and not op.is_view and op.overloadpacket.__name__ not in MOVES:
            assert not any(getattr(x, "dtype", None) in BARE for x in tree_leaves(args)), op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("dtype", BARE)
def test_a_table_of_unsigned_keys_and_values(dtype, shape, real_device):
    def unsigned(numbers, dtype=dtype, shape=shape):
        column = torch.tensor(numbers, dtype=dtype, device=real_device)
        return column.view(-1, *[1] * len(shape)).expand(-1, *shape)

    top = torch.iinfo(dtype).max
    keys, values = unsigned([2**64 - 1, 3, 3], torch.uint64, ()), unsigned([top, 7, 7])
    asked, defaults = unsigned([2**64 - 1, 4], torch.uint64, ()), unsigned([1, top - 1])
    with OnlyMoves():
        changing = mx.MutableHashTable(torch.uint64, dtype, values[1], device=real_device)
        changing.insert(keys, values)
        changing.remove(asked[1:])
        for table in (mx.HashTable(mx.TensorInitializer(keys, values), 0), changing):
            table = copy.deepcopy(table)
            table.initialize()
            assert table(asked, defaults).tolist() == unsigned([top, top - 1]).tolist()
            assert table([3]).tolist() == unsigned([7]).tolist()
            assert table.export()[0].tolist() == [3, 2**64 - 1]


def embedded(ids):
    layer = mx.nn.HashEmbedding(2, 1, num_oov_buckets=3, padding_id=1, device=ids.device)
    layer(ids).sum().backward()
    return layer.eval()(ids)


def adapted(ids):
    ids = ids.long() if ids.dtype is torch.uint64 else ids  # It takes no uint64.
    layer = mx.nn.IntegerLookup(num_oov_indices=3).to(ids.device)
    layer.adapt(ids)
    return layer(ids)


def weights_for(numbers):
    return torch.full((len(numbers), 10), 0.1, device=numbers.device, requires_grad=True)


CALLS = {
    "rates": lambda x: mx.sample_poisson(x, dtype=x.dtype),
    "trials": lambda x: mx.sample_binomial(x, 0.5, dtype=x.dtype),
    "means": lambda x: mx.sample_normal(x, x, dtype=torch.float64),
    "weights": lambda x: mx.sample_multinomial(x, 3, dtype=x.dtype),
    "counts": lambda x: mx.sample_counts(9, x),
    "alias": lambda x: mx.AliasSampler(x).sample(3),
    "probs": lambda x: mx.sample_multinomial(weights_for(x), get_prob=True, dtype=x.dtype)[1],
    "scores": lambda x: mx.categorical_log_prob(weights_for(x), x),
    "top_k": lambda x: mx.sample_categorical(weights_for(x), top_k=x),
    "penalties": lambda x: mx.penalize_(weights_for(x).detach(), x[:, None], frequency=0.5),
    "keys": lambda x: mx.random.fold_in(mx.random.keys(x).to(torch.uint64), x),
    "unique": lambda x: mx.unique(x, return_inverse=True, return_counts=True)[0],
    "isin": lambda x: mx.isin(x, x[:2].long()) | mx.isin(x.long(), x[:2]) | mx.isin(x, x),
    "embedding": embedded,
    "lookup": adapted,
}


@pytest.mark.filterwarnings("ignore:.*rows are taken")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", BARE)
def test_other_calls_on_unsigned_tensors(name, dtype, real_device):
    numbers = torch.tensor([3, 1, 8, 3, 5], dtype=dtype, device=real_device)
    with OnlyMoves():
        result = CALLS[name](numbers)
        if result.requires_grad and name != "embedding":
            result.sum().backward()


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64])
def test_the_oov_buckets_of_a_portable_table_away_from_the_cpu(dtype):
    """On the CPU it multiplies uint64, since signed overflow is undefined in inductor's C++."""
    ids = torch.tensor([3, 2**40], dtype=dtype)
    table = mx.portable(mx.VocabularyTable(mx.TensorInitializer(ids, [0, 1]), 7))
    with OnlyMoves():
        assert table.to("meta")(ids.to("meta")).shape == (2,)
