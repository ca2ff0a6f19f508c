import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_same, layouts_of
from torchmx import reshape_like, shape_array, shape_arrayParam, size_array

SIZES = st.lists(st.integers(0, 4), max_size=4)
INDICES = st.none() | st.integers(-5, 5)


@given(SIZES, INDICES, INDICES)
def test_shape_array_is_a_slice_that_is_never_clamped(device, shape, begin, end):
    data, rank = torch.empty(shape, dtype=torch.bool, device=device), len(shape)
    start, stop, _ = slice(begin, end).indices(rank)
    if all(i is None or abs(i) <= rank for i in (begin, end)) and start <= stop:
        result = shape_array(data, begin, end)
        assert_same(result, torch.tensor(shape[begin:end], dtype=torch.int64))
        assert result.device == data.device
    else:
        with pytest.raises(ValueError, match=f"shape_array: lhs_begin={begin} and lhs_end={end}"):
            shape_array(data, begin, end)
    assert_same(size_array(data), torch.tensor([math.prod(shape)]))


def test_sizes_past_32_bits(device):
    data = torch.empty((), device=device).expand(2**40 + 1, 3)
    assert shape_array(data).tolist() == [2**40 + 1, 3]
    assert size_array(data).tolist() == [3 * 2**40 + 3]


def test_results_are_on_the_device_of_the_data_not_the_default_one():
    data = torch.ones(2, 3)
    with torch.device("meta"):
        assert (shape_array(data).tolist(), size_array(data).tolist()) == ([2, 3], [6])


def test_sparse_tensors_have_a_shape_and_nested_ones_none():
    sparse = torch.eye(2, 3).to_sparse()
    assert (shape_array(sparse).tolist(), size_array(sparse).tolist()) == ([2, 3], [6])
    assert reshape_like(torch.ones(6), sparse).shape == (2, 3)
    with pytest.raises(TypeError, match="lhs must be a dense tensor"):
        reshape_like(sparse, torch.ones(6))
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert size_array(nested).tolist() == [5]
    with pytest.raises(TypeError, match="shape_array: data is a nested tensor"):
        shape_array(nested)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: shape_array(x, rhs_begin=1),
        lambda x: torch.ops.torchmx.shape_array(x, rhs_end=0),
        lambda x: shape_arrayParam(x).setRhs_end(1).invoke(),
    ],
)
def test_an_rhs_range_is_ignored_with_a_warning(call):
    with pytest.warns(UserWarning, match="ignored.*reshape_like"):
        assert call(torch.empty(2, 3)).tolist() == [2, 3]


@pytest.mark.usefixtures("fresh_compiler")
def test_an_rhs_range_compiles_in_silence():
    compiled = torch.compile(lambda x: shape_array(x, 1, 2, 1), fullgraph=True, backend="aot_eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shape_array")
        assert compiled(torch.empty(2, 3)).tolist() == [3]


def test_out_is_filled_or_left_alone(device):
    data, out = torch.empty(2, 3, device=device), torch.zeros(4, dtype=torch.int64, device=device)
    every_other = out[::2]
    assert shape_array(data, out=every_other) is every_other
    with pytest.raises(ValueError, match=r"shape_array: out has shape \(4,\)"):
        shape_array(data, out=out)
    assert out.tolist() == [2, 0, 3, 0]


@given(SIZES, SIZES.filter(bool), SIZES, st.booleans(), st.data())
def test_reshape_like_splices_shapes_and_keeps_the_order(device, left, middle, right, back, data):
    taken = [*data.draw(st.permutations(middle)), 1]
    values = np.arange(math.prod(left + middle + right))
    lhs = torch.from_numpy(values.reshape(left + middle + right)).to(device)
    rhs = torch.empty([*right, *taken, 9], device="meta")
    ranges = [len(left), len(left + middle), len(right), len(right + taken)]
    if back:
        ranges = [-len(middle + right), -len(right) or None, -len(taken) - 1, -1]
    expected = torch.from_numpy(values.reshape(left + taken + right))
    assert_same(reshape_like(lhs, rhs, *ranges), expected)


def test_reshape_like_gives_a_contiguous_copy(device):
    values = torch.arange(6.0, device=device).reshape(2, 3)
    for lhs in [values.clone(), *layouts_of(values)]:
        result = reshape_like(lhs, values.T)
        assert result.tolist() == [[0, 1], [2, 3], [4, 5]]
        assert result.is_contiguous()
        result.zero_()
        assert_same(lhs, values)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rhs_end": 2}, ValueError, r"\(5, 6\) and 30 elements.*shape \(5, 2\) and 10"),
        ({"lhs_begin": 2}, ValueError, r"lhs_begin=2 and lhs_end=None .* non-empty .* \(5, 6\)"),
        ({"rhs_begin": -4}, ValueError, r"rhs_begin=-4 .* the 3 dimensions"),
        ({"lhs_end": 1.0}, TypeError, "lhs_end must be an integer, but is 1.0"),
        ({"lhs_end": torch.tensor([1, 2])}, TypeError, "lhs_end must be an integer"),
        ({"rhs": (5, 6)}, TypeError, "rhs must be a tensor, but has type tuple"),
    ],
)
def test_reshape_like_names_what_is_wrong(arguments, error, message):
    with pytest.raises(error, match=f"reshape_like: .*{message}"):
        reshape_like(**{"lhs": torch.empty(5, 6), "rhs": torch.empty(5, 2, 3), **arguments})
