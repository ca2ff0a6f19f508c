"""Replays the calls recorded from MXNet 1.9.1 in tests/data/mxnet.json.

A case has an `op`, its `inputs`, `kwargs` and `out`, the shape mode `np_shape`, and what to
`expect`: an error, or outputs and the gradients for `head_grad`. A tensor is a dtype and a shape
with flat `data`, the `one_hot` column of each row, or a `fill` that defaults to zero. `check` is
`exact`, `shape` (values were not recorded), `stats` (counts or moments of one random draw) or
`given_samples` (the rest must follow from the first output). `quirk` marks a flaw of MXNet.
"""

import contextlib
import json
import math

import numpy as np
import pytest
import scipy.stats
import torch
from torch.utils._pytree import tree_leaves

import torchmx
from tests.oracles import FALSE_ALARM, chi_square_pvalue, poisson_pvalue
from tests.support import DATA, assert_same
from torchmx import NumpyScope, random

CASES = {case["id"]: case for case in json.loads((DATA / "mxnet.json").read_text())["cases"]}


def tensor_of(record, device="cpu"):
    dtype, shape = getattr(torch, record["dtype"]), record["shape"]
    if "one_hot" in record:
        values = torch.nn.functional.one_hot(torch.tensor(record["one_hot"]), shape[-1]).to(dtype)
    elif "data" in record:
        numbers = [float(x) if isinstance(x, str) else x for x in record["data"]]
        values = torch.tensor(numbers, dtype=dtype)
    else:
        values = torch.full(shape, record.get("fill", 0), dtype=dtype)
    return values.reshape(shape).to(device)


class Replay:
    """A case with its tensors, called as a function or through its builder."""

    def __init__(self, case, device, by_builder=False):
        self.case, self.by_builder, self.kwargs = case, by_builder, dict(case["kwargs"])
        self.inputs = [
            tensor_of(x, device).requires_grad_("head_grad" in case) for x in case["inputs"]
        ]
        self.outs = [tensor_of(x, device) for x in case.get("out", [])]
        if self.outs:
            self.kwargs["out"] = self.outs if len(self.outs) > 1 else self.outs[0]

    def __call__(self, **more):
        with NumpyScope(self.case["np_shape"]):
            if self.by_builder:
                param = getattr(torchmx, self.case["op"] + "Param")(*self.inputs)
                for name, value in self.kwargs.items():
                    getattr(param, "set" + name.capitalize())(value)
                results = param.invoke(**more)
            else:
                results = getattr(torchmx, self.case["op"])(*self.inputs, **self.kwargs, **more)
        results = tree_leaves(results)
        assert all(result is out for result, out in zip(results, self.outs, strict=False))
        return results


def raises(message):
    def check(replay):
        with pytest.raises(ValueError, match=message):
            replay()

    return check


def gives(*outputs, warning=None):
    """Each output is a tensor, or a function of the case that returns one."""

    def check(replay):
        with pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext():
            results = replay()
        assert_same(results, [x(replay.case) if callable(x) else x for x in outputs])

    return check


def zeros(case):
    """What rates of zero give."""
    (lam,), shape = case["inputs"], np.atleast_1d(case["kwargs"].get("shape", ())).tolist()
    dtype = case["out"][0]["dtype"] if "out" in case else case["kwargs"].get("dtype", "float32")
    return torch.zeros(lam["shape"] + shape, dtype=getattr(torch, dtype))


def hot_columns(case):
    """What one-hot rows give."""
    (data,), kwargs = case["inputs"], case["kwargs"]
    columns = torch.tensor(data["one_hot"], dtype=getattr(torch, kwargs.get("dtype", "int32")))
    columns = columns.reshape(data["shape"][:-1])
    return torch.stack([columns] * kwargs["shape"], -1) if kwargs.get("shape") else columns


def follows_the_weights(replay):
    (samples,), weights = replay(), replay.inputs[0].double().cpu()
    assert (samples.shape, samples.dtype) == ((replay.kwargs["shape"],), torch.int32)
    counts = np.bincount(samples.cpu(), minlength=len(weights))
    assert len(counts) == len(weights)
    assert chi_square_pvalue(counts, weights / weights.sum()) > FALSE_ALARM


def follows_the_rate(replay):
    (counts,), rate = replay(), replay.inputs[0].item()
    assert counts.shape == (1, replay.kwargs["shape"])
    assert (counts - rate).abs().max() < 8 * rate**0.5
    if counts.numel() > 1000:
        assert poisson_pvalue(counts[0].long().cpu().numpy(), rate) > FALSE_ALARM


def ids(prefix, *numbers):
    return [f"{prefix}-{number}" for number in numbers]


# (why, cases, our result). docs/reference/mxnet.md tells users the same.
DIFFERENCES = [
    (
        "One draw from a vector is 0-dim in NumPy mode",
        ids("multinomial-shape", 24, 25),
        gives(hot_columns),
    ),
    (
        "Poisson takes a shape with a zero",
        ids("poisson-shape", 6, 7, 14, 15, 22, 23, 30, 31, 38, 39, 46, 47),
        gives(zeros),
    ),
    (
        "NumPy mode has 0-dim and empty rates",
        ids("poisson-degenerate", *range(8, 16)),
        gives(zeros),
    ),
    (
        "NumPy mode has empty batches",
        ids("multinomial-degenerate", 6),
        gives(torch.zeros(0, dtype=torch.int32)),
    ),
    (
        "NumPy mode reshapes to a scalar",
        ids("reshape_like-degenerate", 6, 7),
        gives(torch.zeros(())),
    ),
    ("NumPy mode reshapes a scalar", ids("reshape_like-degenerate", 5), gives(torch.zeros(1))),
    (
        "Legacy mode has no 0-dim or empty inputs",
        ids("shape_array", 1, 2) + ids("size_array", 0, 1, 2),
        raises("NumpyScope"),
    ),
    ("Indices may have any integer dtype", ids("multinomial-dtype", 1, 3), gives(hot_columns)),
    (
        "Counts may be integers",
        ids("poisson-dtype", 0, 1, 2, 3) + ids("poisson-out", 4),
        gives(zeros),
    ),
    (
        "One out takes the samples of get_prob",
        ids("multinomial-out", 6),
        gives(hot_columns, torch.zeros(2)),
    ),
    (
        "An index must not wrap or round",
        ids("multinomial-capacity", 2, 3, 6),
        raises("holds indices up to"),
    ),
    (
        "Weights need not sum to one",
        ids("multinomial-bad-row", 0, 1, 2) + ids("multinomial-half", 1),
        follows_the_weights,
    ),
    ("A row of zeros is an error", ids("multinomial-bad-row", 3), raises("no positive weight")),
    (
        "A bad weight is an error",
        ids("multinomial-bad-row", 4, 5, 6, 7, 8),
        raises("finite and not negative"),
    ),
    (
        "A bad rate is an error",
        ids("poisson-bad-rate", 0, 1, 2, 3, 5),
        raises("between 0 and 1e18"),
    ),
    (
        "Large rates are exact",
        ids("poisson-bad-rate", 4) + ids("poisson-moments", 8, 9, 10, 11, 12),
        follows_the_rate,
    ),
    (
        "A count must not become inf",
        ids("poisson-half-overflow", 0),
        raises("past the range of torch.float16"),
    ),
    ("The lhs range selects", ids("shape_array-range", 0), gives(torch.tensor([3, 2]))),
    ("The lhs range selects", ids("shape_array-range", 1), gives(torch.tensor([2, 2]))),
    (
        "The rhs range warns",
        ids("shape_array-range", 2),
        gives(torch.tensor([7, 8, 6]), warning="reshape_like"),
    ),
    (
        "The rhs range warns",
        ids("shape_array-range", 3),
        gives(torch.tensor([5, 8, 4]), warning="reshape_like"),
    ),
    (
        "The rhs range warns",
        ids("shape_array-range", 4),
        gives(torch.tensor([2]), warning="reshape_like"),
    ),
    ("The lhs range is checked", ids("shape_array-range", 5), raises("lhs_begin=99")),
]
OUR_RESULTS = {name: check for _, names, check in DIFFERENCES for name in names}


def keys_that_draw(data, samples, shape):
    """For each row, a key under which our sampler draws the recorded samples."""
    rows, keys = data.detach().reshape(-1, data.shape[-1]), []
    for row, wanted in zip(rows, samples.reshape(len(rows), -1), strict=True):
        # So many that all of them miss with probability e^-20.
        tries = int(20 / row.double()[wanted.long()].prod())
        candidates = random.split(random.key(0, data.device), tries)
        drawn = torchmx.sample_multinomial(row.expand(tries, -1), shape, key=candidates)
        keys.append(candidates[(drawn.reshape(tries, -1) == wanted).all(-1)][0])
    return torch.stack(keys).reshape(*data.shape[:-1], 2)


def check_counts(samples, recorded):
    """Ours and MXNet's are two samples of one distribution."""
    values, counts = samples.unique(return_counts=True)
    assert list(map(str, values.tolist())) == list(recorded)
    table = [counts.tolist(), list(recorded.values())]
    assert scipy.stats.chi2_contingency(table).pvalue > FALSE_ALARM


def check_moments(counts, rate, recorded):
    """Ours and MXNet's are both within sampling error of the rate."""
    n, z = counts.numel(), scipy.stats.norm.isf(FALSE_ALARM / 4)
    for mean, variance in [(counts.mean(), counts.var()), (recorded["mean"], recorded["variance"])]:
        assert abs(mean - rate) < z * math.sqrt(rate / n)
        assert abs(variance - rate) < z * math.sqrt((rate + 2 * rate**2) / n)


def check_as_recorded(replay):
    case, expect, device = replay.case, replay.case["expect"], replay.inputs[0].device
    if "error" in expect:
        with pytest.raises((ValueError, TypeError), match=f"^{case['op']}: "):
            replay()
        return
    outputs = [tensor_of(record, device) for record in expect["outputs"]]
    if case["check"] == "given_samples":
        results = replay(key=keys_that_draw(replay.inputs[0], outputs[0], case["kwargs"]["shape"]))
        error = 2e-3 if outputs[1].dtype is torch.float16 else 1e-6
    else:
        results, error = replay(), 0
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in outputs]
    if "counts" in expect:
        check_counts(results[0], expect["counts"])
    elif "mean" in expect:
        check_moments(results[0], replay.inputs[0].item(), expect)
    elif case["check"] != "shape":
        torch.testing.assert_close(results, outputs, rtol=error, atol=error)
    if "grads" in expect:
        if results[-1].requires_grad:
            results[-1].backward(tensor_of(case["head_grad"], device))
        # Where MXNet writes a gradient of zeros, PyTorch writes none.
        ours = [torch.zeros_like(x) if x.grad is None else x.grad for x in replay.inputs]
        theirs = [tensor_of(record, device) for record in expect["grads"]]
        torch.testing.assert_close(ours, theirs, rtol=error, atol=error)


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_call(name, real_device):
    case, check = CASES[name], OUR_RESULTS.get(name, check_as_recorded)
    check(Replay(case, real_device))
    if case["op"] != "size_array":  # It has no builder.
        check(Replay(case, real_device, by_builder=True))


@pytest.mark.filterwarnings("error:shape_array")
@pytest.mark.parametrize("name", OUR_RESULTS)
def test_a_listed_difference_is_a_real_one(name):
    with pytest.raises((AssertionError, ValueError, UserWarning, pytest.fail.Exception)):
        check_as_recorded(Replay(CASES[name], "cpu"))
