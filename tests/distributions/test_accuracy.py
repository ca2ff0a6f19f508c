"""Every member of every class, inherited or not, against mpmath over its whole range."""

import itertools
import math

import mpmath
import pytest
import torch
from scipy import special, stats
from torch import distributions as theirs

from tests.distributions import exact
from tests.support import FLOATS
from torchmx import distributions as ours

SHAPES = [1e-30, 1e-3, 0.3, 1, 1.5, 300, 3e4, 1e7, 1e15]
SCALES = [1e-25, 1e-4, 0.242, 7, 1000, 1e25]
PROBS = [1e-30, 1e-9, 1e-3, 0.31, 0.5, 0.999]
LOGITS = [-80, -12, -0.5, 0, 3, 25]
TOTALS = [1, 12, 90, 1001, 123456789, 2**50]
ROWS = [
    [1, 1, 1],
    [0.3, 0.5, 0.02],
    [1, 0.5, 1],
    [2, 2, 2],
    [1e-3, 1e-30, 4],
    [3e4, 1, 1e-3],
    [300, 1e7, 2e6, 9],
    [1e15, 3, 1e7],
]
LOGIT_ROWS = [[0, 0, 0], [0, -20, -21], [0.3, 1, -2, -60], [1e4, 9984, 9992]]


def grid(**columns):
    return [dict(zip(columns, row, strict=True)) for row in itertools.product(*columns.values())]


def by_either(probs, logits, **others):
    return grid(**others, probs=probs) + grid(**others, logits=logits)


CASES = {
    "Normal": grid(loc=[0, -3, 2000, 1e30], scale=SCALES),
    "Gamma": grid(concentration=SHAPES, rate=[1e-25, 1e-3, 1, 3e4, 1e20]),
    "Beta": grid(concentration1=SHAPES, concentration0=SHAPES),
    "Dirichlet": grid(concentration=ROWS),
    "Poisson": grid(rate=SHAPES),
    "Binomial": by_either(PROBS, LOGITS, total_count=TOTALS),
    "NegativeBinomial": by_either(PROBS, LOGITS, total_count=[1e-6, 0.37, 1, 300, 1e8]),
    "Categorical": by_either(ROWS, LOGIT_ROWS),
    "Multinomial": by_either(ROWS[:3], LOGIT_ROWS, total_count=[1, 12, 1001, 2**50]),
}
# These take a value, or are not numbers.
OTHER_MEMBERS = {"log_prob", "cdf", "icdf", "sample", "rsample", "sample_n", "expand", "support"}
STRUCTURE = {"arg_constraints", "batch_shape", "event_shape", "param_shape", "enumerate_support"}
STRUCTURE |= {"has_rsample", "has_enumerate_support", "set_default_validate_args"}
LOGARITHMS = {"log_prob", "entropy", "logits"}

each_class_and_dtype = pytest.mark.parametrize(
    ("name", "dtype"), list(itertools.product(CASES, FLOATS)), ids=str
)


@pytest.fixture(autouse=True)
def digits():
    with mpmath.workdps(120):
        yield


def precise(x):
    x = x.tolist() if isinstance(x, torch.Tensor) else x
    return [precise(y) for y in x] if isinstance(x, list) else mpmath.mpf(x)


def rounded(x, dtype):
    numbers = [float(y) for y in x] if isinstance(x, list) else float(x)
    return torch.tensor(numbers, dtype=torch.float64).to(dtype)


def build(name, parameters, dtype, module=ours):
    """The class and its exact twin, or None if the dtype has no such parameters."""
    tensors = {key: rounded(x, dtype) for key, x in parameters.items()}
    if name in ("Binomial", "Multinomial"):
        tensors["total_count"] = torch.tensor(parameters["total_count"])
    for key, x in tensors.items():
        is_lost = (x == 0) != (torch.tensor(parameters[key], dtype=torch.float64) == 0)
        if not x.isfinite().all() or is_lost.any() or (key == "probs" and x.dim() == 0 and x == 1):
            return None
    law = getattr(exact, name)(**{key: precise(x) for key, x in tensors.items()})
    return getattr(module, name)(**tensors), law


def built(name, dtype):
    pairs = [(parameters, build(name, parameters, dtype)) for parameters in CASES[name]]
    return [(parameters, *pair) for parameters, pair in pairs if pair]


def error_of(found, right, dtype, scale=0):
    """In units of the dtype's precision, as a share of the result's size plus `scale`."""
    if isinstance(right, list):
        return max(error_of(x, y, dtype, scale) for x, y in zip(found, right, strict=True))
    found, right, info = found.item(), mpmath.mpf(right), torch.finfo(dtype)
    if mpmath.isnan(right) or math.isnan(found):
        return 0 if mpmath.isnan(right) and math.isnan(found) else math.inf
    if abs(right) > info.max * (1 - info.eps):
        return 0 if found * mpmath.sign(right) > info.max * (1 - 2 * info.eps) else math.inf
    return float(abs(found - right) / (abs(right) + scale + info.tiny) / info.eps)


def allowed(dtype):
    """Half precision is rounded once. The others gather the rounding of a few operations."""
    return {2: 0.51, 4: 8, 8: 32}[dtype.itemsize]


def size_of_logs(*numbers):
    """The logarithms of extreme arguments may cancel, and leave their rounding."""
    flat = [y for x in numbers for y in (x if isinstance(x, list) else [x])]
    return 1 + max(abs(math.log(abs(x))) for x in (*flat, 1) if x) / 4


def rounding_of_means(law, dtype):
    """A mean, or the sum of a row's shares, is rounded to float64. A score moves this much."""
    if dtype is not torch.float64:
        return 0
    if isinstance(law, (exact.Trials, exact.Multinomial)):
        return mpmath.sqrt(max(mpmath.matrix([law.mean()]) + mpmath.matrix([law.variance()])))
    return law.total if isinstance(law, exact.Dirichlet) else 0


def members_of(name):
    public = {x for x in dir(getattr(ours, name)) if not x.startswith("_")}
    return sorted(public - OTHER_MEMBERS - STRUCTURE - set(CASES[name][0]) | {"entropy"})


@each_class_and_dtype
def test_moments_modes_and_entropies(name, dtype):
    faults, asked = [], 0
    for (parameters, model, law), member in itertools.product(built(name, dtype), members_of(name)):
        if not hasattr(law, member) or (member == "perplexity" and not hasattr(law, "entropy")):
            with pytest.raises(NotImplementedError):  # As in torch, so no member goes untested.
                getattr(model, member)()
            continue
        found, right = getattr(model, member), getattr(law, member)()
        found, asked = found() if callable(found) else found, asked + 1
        logs = size_of_logs(*parameters.values())
        error = error_of(found, right, dtype, logs if member in LOGARITHMS else 0)
        if member == "perplexity":  # An exponential makes an absolute error a relative one.
            error /= logs + min(abs(float(law.entropy())), 800)
        if member == "probs" and "logits" in parameters:
            error /= 1 + max(abs(float(x)) for x in mpmath.matrix([law.logits()])) / 4
        if member in ("entropy", "perplexity") and "total_count" in parameters:
            error /= 1 + rounding_of_means(law, dtype)
        assert found.dtype is dtype or member == "mode"
        if error > allowed(dtype):
            faults.append((parameters, member, found.tolist(), mpmath.nstr(right, 9), error))
    assert asked > 10 and not faults


def scored_points(name, law, dtype):
    is_count = isinstance(law, (exact.Counts, exact.Multinomial, exact.Categorical))
    for point in law.points():
        value = rounded(point, torch.float64 if is_count else dtype)
        if value.isfinite().all() and (not is_count or value.max() < 2**53):
            yield value.long() if is_count else value


@each_class_and_dtype
def test_log_probabilities(name, dtype, on_device):
    faults, asked = [], 0
    for parameters, model, law in built(name, dtype):
        for value in scored_points(name, law, dtype):
            found, right, asked = model.log_prob(value), law.log_prob(precise(value)), asked + 1
            scale = size_of_logs(*parameters.values(), value.tolist())
            scale += rounding_of_means(law, dtype)
            # As in torch, integer counts give a Poisson's scores the default dtype at least.
            assert found.dtype is dtype or (name == "Poisson" and dtype.itemsize == 2)
            if (error := error_of(found, right, dtype, scale)) > allowed(dtype):
                faults.append((parameters, value.tolist(), found.item(), float(right), error))
    assert asked > 10 and not faults


@pytest.mark.parametrize("name", ["Normal", "Gamma", "Beta", "Dirichlet"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradients_of_log_densities(name, dtype, on_device):
    """A slope crosses zero, so its error is judged by the square root of the curvature too."""
    faults, kind = [], getattr(exact, name)
    for parameters, _, law in built(name, dtype)[::2]:
        for value in scored_points(name, law, dtype):
            if name != "Normal" and (value.min() == 0 or (name == "Beta" and value == 1)):
                continue
            leaves = [rounded(x, dtype).requires_grad_() for x in parameters.values()]
            leaves.append(value.requires_grad_())
            found = torch.autograd.grad(getattr(ours, name)(*leaves[:-1]).log_prob(value), leaves)
            point = [precise(x) for x in leaves]
            for which, slope in enumerate(found):
                start = point[which][0] if name == "Dirichlet" else point[which]

                def score(x, which=which, point=point):
                    moved = list(point)
                    moved[which] = [x, *point[which][1:]] if name == "Dirichlet" else x
                    return kind(*moved[:-1]).log_prob(moved[-1])

                step = (abs(start) or mpmath.mpf(1e-30)) * mpmath.mpf(1e-30)
                below, at, above = (score(start + n * step) for n in (-1, 0, 1))
                right, bend = (above - below) / (2 * step), abs(above - 2 * at + below) / step**2
                if max(abs(at), abs(right)) > 0.75 * torch.finfo(dtype).max:
                    continue
                scale = mpmath.sqrt(bend) + (law.total if name == "Dirichlet" and which else 0)
                scale += 1 / start if name == "Beta" and which < 2 else 0
                if (error := error_of(slope.flatten()[0], right, dtype, scale)) > 64:
                    faults.append((parameters, value.tolist(), which, slope, float(right), error))
    assert not faults


@pytest.mark.parametrize("name", ["Normal", "Gamma"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_cumulative_probabilities_in_both_tails(name, dtype):
    faults = []
    for parameters, model, law in built(name, dtype)[::3]:
        for value in scored_points(name, law, dtype):
            with mpmath.workdps(32):
                found, right = model.cdf(value), law.cdf(precise(value))
            # A tail multiplies the rounding of its argument in float64, and so does a large shape.
            loss = 1 + abs(mpmath.log(right + 1e-300)) + (name == "Gamma" and law.a**0.5)
            error = error_of(found, right, dtype) / (loss if dtype is torch.float64 else 1)
            if error > allowed(dtype):
                faults.append((parameters, value.item(), found.item(), float(right), error))
    assert not faults


@pytest.mark.parametrize("dtype", FLOATS)
def test_normal_quantiles_in_both_tails(dtype):
    info = torch.finfo(dtype)
    levels = torch.tensor([info.tiny, 1e-4, 0.3, 0.5 + info.eps, 1 - info.eps], dtype=dtype)
    model, law = build("Normal", {"loc": 0, "scale": 3}, dtype)
    right = [law.icdf(p) for p in precise(levels)]
    assert error_of(model.icdf(levels), right, dtype) <= allowed(dtype)


def test_normal_quantiles_at_the_ends():
    levels = torch.tensor([0, 5e-324, 1e-310, 0.5, 1, 1.5, -0.1, math.nan], dtype=torch.float64)
    expected = 2 + 3 * torch.from_numpy(special.ndtri(levels.numpy()))
    for dtype, places in ((torch.float64, range(8)), (torch.float32, [0, 3, 4, 5, 6, 7])):
        found = ours.Normal(2.0, 3.0).icdf(levels[list(places)].to(dtype))
        torch.testing.assert_close(found, expected[list(places)].to(dtype), equal_nan=True)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-12)])
def test_cumulative_probabilities_and_quantiles_at_random_points(dtype, error, device):
    torch.manual_seed(3)
    n = 3000 if device.type == "cpu" else 200
    loc, scale, z = torch.randn(n), (2 * torch.randn(n)).exp(), 3 * torch.randn(n)
    shape = (2.5 * torch.randn(n) + 1).exp().clamp(max=3e3)  # Each method, and its borders.
    given = loc, scale, loc + scale * z, z.sigmoid(), shape, shape * (z / (shape + 1).sqrt()).exp()
    loc, scale, x, level, shape, u = (y.to(device, dtype) for y in given)
    normal = ours.Normal(loc, scale)
    found = normal.cdf(x), normal.icdf(level), ours.Gamma(shape, 1.0).cdf(u)
    loc, scale, x, level, shape, u = (y.double().numpy() for y in given)
    expected = (
        stats.norm.cdf(x, loc, scale),
        stats.norm.ppf(level, loc, scale),
        special.gammainc(shape, u),
    )
    for own, right in zip(found, expected, strict=True):
        assert own.tolist() == pytest.approx(right.tolist(), rel=error, abs=1e-37)


@pytest.mark.parametrize("member", ["normal", "quantile", "gamma"])
def test_gradients_of_cumulative_probabilities_and_quantiles(member):
    shapes = torch.tensor([0.3, 1, 4, 30], dtype=torch.float64)
    call = {
        "normal": lambda x, y: ours.Normal(x, y).cdf(x * y),
        "quantile": lambda x, y: ours.Normal(x, y).icdf(x / (x + y)),
        "gamma": lambda x, y: ours.Gamma(shapes, x).cdf(y * shapes),
    }[member]
    leaves = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True)
        for x in ([0.2, 3, 1, 0.5], [1, 0.7, 2.5, 2.2])
    ]
    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, leaves)
    narrow = [x.detach().float().requires_grad_() for x in leaves]
    found, expected = (torch.autograd.grad(call(*x).sum(), x) for x in (narrow, leaves))
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=1e-6)


def test_a_gammas_cumulative_probability_has_a_slope_in_its_shape():
    shapes = torch.tensor([0.05, 1, 4, 4, 300, 2], dtype=torch.float64, requires_grad=True)
    values = torch.tensor([0.01, 0.5, 0.1, 20, 140, 0], dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda a: ours.Gamma(a, 2.0).cdf(values), shapes, check_forward_ad=True, atol=1e-8
    )


def nearby(parameters, dtype):
    """A few steps of the dtype away, where a divergence is a tiny difference of large terms."""
    key = list(parameters)[-1]
    x, factor = parameters[key], 1 + max(torch.finfo(dtype).eps, 1e-7) ** 0.75
    moved = [x[0], x[1] / factor, *x[2:]] if isinstance(x, list) else x / factor
    return {**parameters, key: moved}


PAIRS = [(name, name) for name in CASES if name not in ("NegativeBinomial", "Multinomial")]
PAIRS += [("Gamma", "Normal"), ("Beta", "Normal"), ("Beta", "Gamma"), ("Gamma", "Gumbel")]


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_divergences(first, second, dtype, on_device):
    faults, asked = [], 0
    others = CASES.get(second, grid(loc=[0, 5], scale=[0.5, 3]))
    for i, (parameters, p, p_law) in enumerate(built(first, dtype)):
        partners = [others[(i * 7 + j * 3) % len(others)] for j in range(2)]
        if first == second:
            kept = {key: x for key, x in parameters.items() if key == "total_count"}
            partners = [parameters, nearby(parameters, dtype), *({**x, **kept} for x in partners)]
        for partner in partners:
            pair = build(second, partner, dtype, ours if second in CASES else theirs)
            if not pair or getattr(p, "param_shape", p.event_shape) != getattr(
                pair[0], "param_shape", pair[0].event_shape
            ):
                continue
            found, right = theirs.kl_divergence(p, pair[0]), exact.divergence(p_law, pair[1])
            logs, asked = size_of_logs(*parameters.values(), *partner.values()), asked + 1
            work = torch.float32 if first == "Categorical" and dtype.itemsize < 8 else torch.float64
            # Near 0 it is right to the rounding of the parameters' difference, and of float64.
            scale = logs * torch.finfo(work).eps / torch.finfo(dtype).eps
            scale *= 1 + mpmath.sqrt(abs(right) * largest_of(parameters, partner))
            if first == "Categorical":
                scale *= mpmath.sqrt(abs(right)) + 1e-7
            assert found.dtype is dtype
            if (error := error_of(found, right, dtype, scale)) > allowed(dtype):
                faults.append((parameters, partner, found.item(), mpmath.nstr(right, 9), error))
    assert asked > 5 and not faults


def largest_of(*parameters):
    """The largest concentration or total, which multiplies the rounding of a ratio."""
    sizes = [x for each in parameters for key, x in each.items() if key[:5] in ("conce", "total")]
    return max([0, *(sum(x) if isinstance(x, list) else x for x in sizes)])


def test_every_finite_divergence_between_our_classes_is_tested():
    tested = set(PAIRS)
    for first, second in itertools.product(CASES, CASES):
        p, q = (build(x, CASES[x][0], torch.float64)[0] for x in (first, second))
        try:
            divergence = theirs.kl_divergence(p, q)
        except NotImplementedError:
            continue
        assert (first, second) in tested or divergence.isinf().all(), (first, second)


@pytest.mark.parametrize("name", ["Normal", "Gamma", "Beta", "Dirichlet", "Poisson"])
def test_the_same_measure_rejects_torchs_formulas(name):
    worst = 0
    for parameters in CASES[name]:
        model, law = build(name, parameters, torch.float32, theirs)
        for value in scored_points(name, law, torch.float32):
            scale = size_of_logs(*parameters.values(), value.tolist())
            right = law.log_prob(precise(value))
            worst = max(worst, error_of(model.log_prob(value), right, torch.float32, scale))
    assert worst > 1e4
