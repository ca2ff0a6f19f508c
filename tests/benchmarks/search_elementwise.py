"""Seeded random calls of the elementwise samplers, and of every member of their distributions."""

import functools

import numpy as np
import torch

import torchmx
from tests.benchmarks.search_categories import LAYOUTS, size_between
from tests.support import FLOATS


def spread(low, high):
    """Each kind of parameter is made from uniform numbers in float64."""
    return lambda u: low * (high / low) ** u


REALS = {"near 0": lambda u: 6 * u - 3}
SCALES = {"near 1": spread(0.5, 2), "wide": spread(0.01, 100)}
SHAPES = {
    "under 1": spread(0.05, 1),
    "near 1": spread(0.3, 10),
    "large": spread(10, 250),
    "huge": spread(100, 1e4),
}
RATES = {
    "zero": lambda u: u * 0,
    "nearly all zero": lambda u: (u > 0.99) * 50.0,
    "under 1": lambda u: u,
    "around 12": lambda u: 11 + 2 * u,
    "pixels": lambda u: (255 * u).round(),
    "near 1e8": spread(1e7, 1e9),
    "1e-9 to 1e15": spread(1e-9, 1e15),
}
CHANCES = {"any": lambda u: 0.02 + 0.96 * u, "rare": spread(1e-4, 0.01)}
TOTALS = {"1": lambda u: u * 0 + 1, "10": lambda u: u * 0 + 10, "200": lambda u: u * 0 + 200}

# By class: the kinds of each parameter.
PARAMETERS = {
    "Uniform": ({"negative": lambda u: -u}, SCALES),
    "Exponential": (SCALES,),
    "Normal": (REALS, SCALES),
    "Gamma": (SHAPES, SCALES),
    "Beta": (SHAPES, SHAPES),
    "Dirichlet": (SHAPES,),
    "Poisson": (RATES,),
    "Binomial": (TOTALS, CHANCES | {"zero": lambda u: u * 0}),
    "NegativeBinomial": (SHAPES, CHANCES),
}
# By class: our function, and NumPy's method, which takes the same parameters.
FUNCTIONS = {
    "Uniform": (torchmx.sample_uniform, "uniform"),
    "Exponential": (torchmx.sample_exponential, "exponential"),
    "Normal": (torchmx.sample_normal, "normal"),
    "Gamma": (torchmx.sample_gamma, "gamma"),
    "Beta": (torchmx.sample_beta, "beta"),
    "Dirichlet": (torchmx.sample_dirichlet, None),  # NumPy's takes a single row.
    "Poisson": (torchmx.sample_poisson, "poisson"),
    "Binomial": (torchmx.sample_binomial, "binomial"),
    "NegativeBinomial": (torchmx.sample_negative_binomial, "negative_binomial"),
}
TORCHS_FUNCTIONS = {"Normal": torch.normal, "Poisson": torch.poisson, "Binomial": torch.binomial}

MEMBERS = {
    "sample": lambda p, x: p.sample(),
    "rsample": lambda p, x: p.rsample(),
    "log_prob": lambda p, x: p.log_prob(x),
    "cdf": lambda p, x: p.cdf(x),
    "icdf": lambda p, x: p.icdf(x.sigmoid()),
    "entropy": lambda p, x: p.entropy(),
    "KL divergence": lambda p, x: torch.distributions.kl_divergence(p, p),
    "mean": lambda p, x: p.mean,
    "mode": lambda p, x: p.mode,
    "variance": lambda p, x: p.variance,
    "stddev": lambda p, x: p.stddev,
}


def with_backward(call, leaves):
    return lambda: torch.autograd.grad(call().sum(), leaves, allow_unused=True)


def function_calls(name, parameters, dtype, backward):
    ours, numpys = FUNCTIONS[name]
    theirs = getattr(torch.distributions, name)(*parameters, validate_args=False)
    calls = {"torchmx": lambda: ours(*parameters, dtype=dtype), "torch": theirs.sample}
    if name == "NegativeBinomial":  # Ours and NumPy's take the chance of the other outcome.
        calls["torchmx"] = functools.partial(ours, parameters[0], 1 - parameters[1], dtype=dtype)
        parameters = parameters[0], 1 - parameters[1]
    if backward:
        calls["torch"] = theirs.rsample
    elif name in TORCHS_FUNCTIONS:
        calls["torch"] = functools.partial(TORCHS_FUNCTIONS[name], *parameters)
    if numpys and not backward:
        arrays = [x.double().numpy() for x in parameters]
        arrays[0] = arrays[0].astype(np.int64) if name == "Binomial" else arrays[0]
        calls["NumPy"] = functools.partial(getattr(np.random.default_rng(0), numpys), *arrays)
    return calls


def member_calls(name, parameters, member):
    """Each builds the distribution, with validation as it is by default."""
    value = getattr(torchmx.distributions, name)(*parameters).sample()

    def call(kind):
        return lambda: MEMBERS[member](kind(*parameters), value)

    modules = {"torchmx": torchmx.distributions, "torch": torch.distributions}
    return {who: call(getattr(module, name)) for who, module in modules.items()}


def calls_of(name, member, kinds, shape, dtype, layout="contiguous", backward=False):
    """The member None stands for the function."""
    made = (own[kind] for own, kind in zip(PARAMETERS[name], kinds, strict=True))
    parameters = [LAYOUTS[layout](x(torch.rand(shape).double()).to(dtype)) for x in made]
    leaves = [x.requires_grad_(backward) for x in parameters[name == "Binomial" :]]
    if member is None:
        calls = function_calls(name, parameters, dtype, backward)
    else:
        calls = member_calls(name, parameters, member)
    return {who: with_backward(x, leaves) for who, x in calls.items()} if backward else calls


def runs(*case):
    """Torch lacks some members, gradients and dtypes, and half precision lacks some values."""
    try:
        for call in calls_of(*case).values():
            call()
    except (RuntimeError, ValueError, AttributeError):
        return False
    return True


def random_case(chooser):
    """A title, and a function that makes the inputs and returns the calls, ours first."""
    while True:
        name = chooser.choice(list(PARAMETERS))
        has_class = hasattr(torchmx.distributions, name)
        member = chooser.choice(list(MEMBERS)) if has_class and chooser.random() < 0.7 else None
        kinds = [chooser.choice(list(own)) for own in PARAMETERS[name]]
        dtype = chooser.choice([*FLOATS, *[torch.float32] * 3])
        layout = chooser.choice([*LAYOUTS, *["contiguous"] * 3])
        backward, size = chooser.random() < 0.4, size_between(chooser, 100, 1e6)
        width = size_between(chooser, 2, size)
        if runs(name, member, kinds, (40, 50), dtype, layout, backward):
            break
    shape = (size // width, width)
    work = f"{name}.{member}" if member else FUNCTIONS[name][0].__name__
    title = (
        f"{work}{' with backward' * backward}, {shape[0]} x {width}, {' and '.join(kinds)}, "
        f"{dtype}, {layout}"
    )
    return title, functools.partial(calls_of, name, member, kinds, shape, dtype, layout, backward)
