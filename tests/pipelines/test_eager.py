"""Autocast, inference mode, meta tensors and checkpointing leave results as they are."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.pipelines.cases import CASES, Program, make_inputs, names_for, without_key
from tests.pipelines.support import assert_match, flat, forms, map_floats, with_gradients
from tests.support import assert_same


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_autocast_changes_no_dtype_or_value(name, precision, real_device):
    inputs = map_floats(lambda x: x.to(precision), make_inputs(real_device))
    program = Program([name], real_device)
    with torch.autocast(real_device.type, torch.bfloat16):
        results = program(inputs)
    assert_match(results, Program([name], real_device)(inputs))


@pytest.mark.parametrize("name", CASES)
def test_inference_mode(name, real_device):
    expected = Program([name], real_device)(make_inputs(real_device))
    with torch.inference_mode():
        program, inputs = Program([name], real_device), make_inputs(real_device)
        assert_match(program(inputs), expected)
    assert_match(Program([name], real_device)(inputs), expected)


@pytest.mark.parametrize("name", names_for("meta"))
def test_meta_tensors_give_shapes_and_dtypes(name):
    expected = Program([name], "cpu")(make_inputs("cpu"))
    for inputs in (make_inputs("meta"), without_key(make_inputs("meta"))):
        results = Program([name], "meta")(inputs)
        assert forms(results) == forms(expected)
        assert all(tensor.is_meta for tensor in tree_leaves(results))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("name", names_for("checkpoint"))
def test_a_checkpoint_recomputes_the_same_results(name, keyed, reentrant, real_device):
    program, inputs = Program([name], real_device), with_gradients(make_inputs(real_device))
    inputs = inputs if keyed else without_key(inputs)
    scale = torch.ones_like(flat(program(inputs)), requires_grad=True)
    forward = checkpoint(lambda x: x * flat(program(inputs)), scale, use_reentrant=reentrant)
    forward.sum().backward()
    assert_same(scale.grad, forward)  # The gradient is the recomputed result.
