"""The one-pass validation accepts and refuses exactly what torch's classes do."""

import itertools
import math

import pytest
import torch

import torchmx

ODD = [0.0, -0.0, 1.0, 0.5, 3.0, -1e-30, 2.0**24 + 2, 2.0**22 + 0.5, math.inf, -math.inf, math.nan]
# By class: valid parameters, and then a valid value.
VALID = {
    "Normal": (0.0, 1.0, 0.0),
    "Gamma": (2.0, 1.0, 1.0),
    "Beta": (2.0, 1.0, 0.5),
    "Poisson": (2.0, 1.0),
    "Binomial": (4.0, 0.5, 1.0),
    "NegativeBinomial": (4.0, 0.5, 1.0),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "every other": lambda x: torch.stack([x, torch.full_like(x, math.nan)], -1)[..., 0],
    "transposed": lambda x: x.T.contiguous().T,
}


def is_refused(kind, *arguments):
    try:
        kind(*arguments[:-1])._validate_sample(arguments[-1])
    except ValueError:
        return True
    return False


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", VALID)
def test_one_odd_element_is_judged_as_by_torch(name, dtype):
    kinds = getattr(torchmx.distributions, name), getattr(torch.distributions, name)
    verdicts = set()
    places = itertools.cycle([0, 127, 128, 299, 200])
    for which, odd, layout in itertools.product(range(len(VALID[name])), ODD, LAYOUTS.values()):
        arguments = [torch.full((3, 100), x, dtype=dtype) for x in VALID[name]]
        arguments[which].view(-1)[next(places)] = odd
        found, expected = (is_refused(kind, *map(layout, arguments)) for kind in kinds)
        assert found == expected, (which, odd)
        verdicts.add(found)
    assert verdicts == {False, True}


@pytest.mark.parametrize("name", ["Normal", "Gamma", "Beta", "Poisson", "Dirichlet"])
@pytest.mark.parametrize("validate", [None, False, True])
def test_a_distribution_has_the_attributes_of_torchs(name, validate):
    parameters = [torch.rand(2, 3) + 0.5 for _ in VALID.get(name, (1, 1))[:-1]]
    modules = torchmx.distributions, torch.distributions
    ours, theirs = (getattr(x, name)(*parameters, validate_args=validate) for x in modules)
    assert vars(ours).keys() - {"_must_resolve"} == vars(theirs).keys()
    assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
    assert ours._validate_args == theirs._validate_args
