"""The ops under opcheck and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.support import assert_same
from torchmx import HashTable, TensorInitializer, sample_multinomial, sample_poisson
from torchmx.random import fold_in, key, split

ops = torch.ops.torchmx
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_opcheck(real_device):
    k, ids = key(1, real_device), torch.arange(6, device=real_device)
    p = torch.rand(3, 5, device=real_device).softmax(-1).requires_grad_()
    slots = ops.hash_table_build(ids, None, 1)
    for op, args, kwargs in [
        (ops.split, (k, 3), {}),
        (ops.fold_in, (k, ids), {}),
        (ops.sample_poisson, (p, [2]), {"key": k}),
        (ops.sample_multinomial, (p, [2], True, torch.float32), {"key": k}),
        (ops._poisson, (p.detach(), k, [2], torch.int32, True), {}),
        (ops._multinomial, (p.detach(), k, [2], torch.int32, False, True), {}),
        (ops.hash_table_build, (ids[:1], ids[:1], 5), {}),
        (ops.hash_table_lookup, (slots, ids, p[0, :2].detach(), torch.rand(6, 2).to(p.device)), {}),
        (ops.hash_table_contains, (slots, ids), {}),
    ]:
        assert set(torch.library.opcheck(op.default, args, kwargs).values()) == {"SUCCESS"}


def test_one_graph_with_every_op_equals_eager(real_device):
    table = HashTable(TensorInitializer([10, 20], [1, 2]), 0).to(real_device)

    def step(ids, logits, k):
        first, second = split(fold_in(k, 3))
        actions, logs = sample_multinomial(logits[table(ids)].softmax(-1), 2, True, key=first)
        return actions, sample_poisson(actions * 10, key=second), logs

    ids = torch.tensor([20, 5, 10], device=real_device)
    logits = torch.randn(3, 7, device=real_device, requires_grad=True)
    eager = step(ids, logits, key(1, real_device))
    compiled = torch.compile(step, fullgraph=True)(ids, logits, key(1, real_device))
    assert_same(compiled[:2], eager[:2])
    gradients = [torch.autograd.grad(result[2].sum(), logits) for result in (compiled, eager)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("sample", [sample_poisson, sample_multinomial])
def test_two_draws_in_one_training_graph_differ(sample, real_device):
    @torch.compile(fullgraph=True)
    def difference(weights):
        return (sample(weights) - sample(weights)) * weights.sum()

    weights = torch.full((100, 50), 5.0, device=real_device, requires_grad=True)
    first = difference(weights)
    assert first.count_nonzero() > first.numel() / 2
    assert not torch.equal(first, difference(weights))


def test_a_compiled_draw_takes_its_whole_key_from_torchs_generator(real_device):
    # Inductor's own random numbers come from a 32-bit seed, so keys would repeat.
    lam = torch.full((50,), 100.0, device=real_device)
    torch.manual_seed(3)
    compiled = torch.compile(lambda x: sample_poisson(x), fullgraph=True)(lam)
    torch.manual_seed(3)
    assert_same(compiled, sample_poisson(lam))


def test_bad_input_is_reported_from_a_compiled_graph(real_device):
    with pytest.raises(ValueError, match=r"lam\[1\] is -2"):
        torch.compile(lambda x: sample_poisson(x - 2), fullgraph=True)(
            torch.tensor([3.0, 0], device=real_device)
        )


def test_loading_tables_of_other_sizes_does_not_recompile(real_device):
    table = HashTable(TensorInitializer([1, 2], torch.ones(2, 2)), 0).to(real_device)
    counter = CompileCounter()
    compiled = torch.compile(table, fullgraph=True, backend=counter)
    for size in range(10, 130, 10):
        values = torch.rand(size, 2)
        table.load_state_dict(HashTable(TensorInitializer(range(size), values), 0).state_dict())
        assert_same(compiled(torch.arange(10, device=real_device)), values[:10])
    assert counter.frame_count == 1
