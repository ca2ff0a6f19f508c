"""How the results of cases are compared and differentiated."""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.pipelines.cases import CASES
from tests.support import assert_same


def assert_match(actual, expected):
    """Results by case are the same, but for the rounding of differentiable floats."""
    assert actual.keys() == expected.keys()
    for name in expected:
        for ours, theirs in zip(
            tree_leaves(actual[name]), tree_leaves(expected[name]), strict=True
        ):
            try:
                if CASES[name].differentiable and theirs.is_floating_point():
                    torch.testing.assert_close(ours, theirs, check_device=False)
                else:
                    assert_same(ours, theirs)
            except AssertionError as error:
                raise AssertionError(f"case {name}: {error}") from None


def flat(results):
    return torch.cat([tensor.flatten().double() for tensor in tree_leaves(results)]).nan_to_num(-1)


def assert_draws_differ(first, second):
    assert first, "no case was run"
    for name in first:
        assert not torch.equal(flat(first[name]), flat(second[name])), f"case {name} repeats"


def assert_fresh_draws(first, second, keyed):
    """Two keyless runs have the form of the keyed one, and differ from each other."""
    for name in first:
        assert forms(first[name]) == forms(second[name]) == forms(keyed[name]), f"case {name}"
    assert_draws_differ(first, second)


def forms(results):
    return [(tensor.shape, tensor.dtype) for tensor in tree_leaves(results)]


def map_floats(function, tensors):
    return tree_map_only(
        torch.Tensor, lambda x: function(x) if x.is_floating_point() else x, tensors
    )


def with_gradients(inputs):
    return map_floats(lambda x: x.clone().requires_grad_(), inputs)


def loss_of(results):
    """A scalar to which each element counts differently."""
    values = flat(results)
    return values @ torch.arange(len(values), device=values.device).double().cos()


def stack(trees, dim=0):
    return tree_map(lambda *tensors: torch.stack(tensors, dim), *trees)
