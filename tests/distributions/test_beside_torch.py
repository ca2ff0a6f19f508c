"""Seeded random programs, each run with our class, with torch's and with an exact twin.

Our results must be the twin's, in the shapes and dtypes of torch's. So we agree with torch wherever
it is right. Our derivatives must also be finite wherever torch's are, unless the exact one is past
the range of the dtype: GradScaler must see that overflow.
"""

import copy
import itertools
import math
import pickle
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import distributions, func
from torch.autograd import forward_ad

from tests.distributions.families import DRAWS, FAMILIES
from tests.support import FLOATS

SIDES = ("ours", "theirs", "exact")
NEEDS = {
    **dict.fromkeys(["assign", "optimize"], "assignment"),
    **dict.fromkeys(["write", "scale"], "writes"),
    **dict.fromkeys(["diverging", "kl_divergence"], "divergence"),
}
PROGRAMS = 50  # For each test, class and dtype.

each_family_and_dtype = pytest.mark.parametrize(
    ("family", "dtype"), list(itertools.product(FAMILIES, FLOATS)), ids=str
)


class Program:
    """The random choices of one program, and a log of them to show if it fails."""

    def __init__(self, family, dtype, seed):
        self.family, self.dtype = FAMILIES[family], dtype
        self.random = random.Random(f"{family} {dtype} {seed}")
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(60))
        self.extreme = self.random.random() < 0.5
        self.batch = self.random.choice([(), (3,), (2, 3)])
        self.log = [f"seed {seed}, batch {self.batch}, extreme: {self.extreme}"]

    def __str__(self):
        return "\n".join(self.log)

    def choose(self, options):
        option = self.random.choice(self.allowed(options))
        self.log.append(getattr(option, "__name__", str(option)))
        return option

    def noise(self, shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def values(self, name):
        parameter, shape = self.family.parameters[name], (*self.batch, *self.family.event)
        values = torch.empty(shape).double().uniform_(*parameter.ordinary, generator=self.generator)
        if self.extreme:
            extremes = values.new_tensor(parameter.extremes(torch.finfo(self.dtype)))
            chosen = extremes[torch.randint(len(extremes), shape, generator=self.generator)]
            if self.family.event:  # One ordinary value keeps each row valid.
                chosen[..., -1] = values[..., -1]
            values = chosen
        self.log.append(f"{name} = {values.to(self.dtype).tolist()}")
        return values.to(self.dtype)

    def construct(self, side, name, values):
        # torch refuses probabilities that it has itself rounded to half precision.
        validate = side == "ours" and not torch._C._are_functorch_transforms_active()
        arguments = {**self.family.fixed, name: values, "validate_args": validate}
        if side == "theirs" and self.family.theirs is distributions.Multinomial:
            # It does not pass `validate_args` on to the distributions that it holds.
            with mock.patch.object(distributions.Distribution, "_validate_args", False):
                return self.family.theirs(**arguments)
        return getattr(self.family, side)(**arguments)

    def allowed(self, options):
        """Those that torch's class has."""
        return [x for x in options if NEEDS.get(getattr(x, "__name__", x)) not in self.family.lacks]

    def is_close(self, actual, exact, scale=1):
        """Half precision rounds once. Wider dtypes gather the rounding of a few operations."""
        info = torch.finfo(self.dtype)
        tolerance = max(info.eps * (8 if self.dtype.itemsize == 2 else 1000), self.family.accuracy)
        actual, exact = actual.detach().double(), exact.detach().double()
        near = (actual - exact).abs() <= tolerance * (exact.abs().nan_to_num(0, 0) + scale)
        overflows = (exact.abs() > info.max * 0.99) & (actual * exact.sign() > info.max * 0.98)
        return bool((near | overflows | (actual.isnan() & exact.isnan())).all())


def given(side, values):
    return values.double().clone() if side == "exact" else values.clone()


# Ways to write new values into a tensor that a distribution has handed out.


def by_index(tensor, values):
    tensor[...] = values


def through_a_view(tensor, values):
    tensor.unsqueeze(0)[0].copy_(values)


def through_data(tensor, values):
    tensor.data.copy_(values)


def by_replacing_data(tensor, values):
    tensor.data = values.clone()


def through_numpy(tensor, values):
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    tensor.detach().view(bits).numpy()[...] = values.view(bits).numpy()


WRITES = [by_index, through_a_view, through_data, by_replacing_data, through_numpy]

# Steps of a program. Each takes the three distributions by side, and may replace them.


def read(program, sides):
    name = program.choose(program.family.parameters)
    for distribution in sides.values():
        getattr(distribution, name)


def assign(program, sides):
    name = program.choose(program.family.parameters)
    values = program.values(name)
    for side, distribution in sides.items():
        setattr(distribution, name, given(side, values))


def write(program, sides):
    """The tensor is taken first and changed later, perhaps after the distribution was used."""
    name, how = program.choose(program.family.parameters), program.choose(WRITES)
    held = {side: getattr(sides[side], name) for side in ("ours", "theirs")}
    if program.choose([True, False]):
        read(program, sides)
        sides["ours"].sample()
    values = program.values(name)
    if not program.extreme and program.choose([True, False]):
        values = held["ours"].detach().clone()
        values[(..., *[0] * len(program.family.event))] = program.family.parameters[name].mask
    if (values == held["ours"]).all(-1).any():
        return  # An unchanged row may keep more precision than the twin could be told of.
    with torch.no_grad():
        for tensor in held.values():
            how(tensor, values)
    setattr(sides["exact"], name, values.double())


def optimize(program, sides):
    if program.extreme:
        return assign(program, sides)
    name = program.choose(program.family.parameters)
    leaf = torch.nn.Parameter(program.values(name))
    for side in ("ours", "theirs"):
        setattr(sides[side], name, leaf)
    optimizer = torch.optim.Adam([leaf], lr=0.02, eps=1e-2)
    for _ in range(2):
        read(program, sides)
        optimizer.zero_grad()
        for _ in range(2):  # Gradients are accumulated, so no graph may be kept between calls.
            sides["ours"].log_prob(sides["ours"].sample()).sum().backward()
        optimizer.step()
    leaf.requires_grad_(False)
    setattr(sides["exact"], name, leaf.double().clone())
    sides["theirs"] = program.construct("theirs", name, leaf.clone())


def duplicate(program, sides):
    def pickled(distribution):
        return pickle.loads(pickle.dumps(distribution))

    how = program.choose([pickled, copy.copy, copy.deepcopy])
    if how is copy.deepcopy:  # It refuses a tensor in a graph, which an optimizer step may leave.
        for name in program.family.parameters:
            getattr(sides["ours"], name)
    sides.update({side: how(distribution) for side, distribution in sides.items()})


STEPS = [read, assign, write, write, optimize, duplicate]

# Ways to wrap a distribution. `side` is that of the other classes that they need.


def bare(program, side, distribution):
    return distribution


def expanded(program, side, distribution):
    return distribution.expand((2, *distribution.batch_shape))


def independent(program, side, distribution):
    return distributions.Independent(distribution, min(len(distribution.batch_shape), 1))


def transformed(program, side, distribution):
    return distributions.TransformedDistribution(distribution, [], validate_args=False)


def mixed(program, side, distribution):
    if not distribution.batch_shape:
        return distribution
    weights = torch.tensor([1, 4, 3], dtype=program.dtype).expand(distribution.batch_shape)
    chooser = getattr(FAMILIES["Categorical"], side)(given(side, weights), validate_args=False)
    return distributions.MixtureSameFamily(chooser, distribution, validate_args=False)


WRAPS = [bare, expanded, independent, transformed, mixed]


def scoring(program, exact):
    """A function from a side and its distribution to the log-probabilities of a wrapped one."""
    wrap = program.choose(WRAPS)
    outcomes = exact.outcomes(program.generator)
    outcomes = outcomes.to(program.dtype) if outcomes.is_floating_point() else outcomes
    if wrap is mixed and program.batch:
        outcomes = outcomes.select(-1 - len(exact.event_shape), 0)
    program.log.append(f"outcomes = {outcomes.tolist()}")
    return lambda side, distribution: wrap(program, side, distribution).log_prob(outcomes)


def diverging(program, exact):
    """The same for a KL divergence, in either order, where the other may be of torch's class."""
    name = program.choose(program.family.parameters)
    values, order = program.values(name), program.choose([1, -1])
    # torch's class holds normalized numbers in half precision, which have lost too much.
    partner = program.choose(["ours", "theirs"] if program.dtype.itemsize > 2 else ["ours"])
    wrap = program.choose([bare, expanded, independent, transformed])

    def divergence(side, distribution):
        other = program.construct(partner if side == "ours" else side, name, given(side, values))
        pair = [wrap(program, side, x) for x in (distribution, other)]
        return distributions.kl_divergence(*pair[::order])

    return divergence


def member(name):
    def value(side, distribution):
        found = getattr(distribution, name)
        return found() if callable(found) else found

    return value


def underflows(program, exact):
    """Whether a probability is too small for its product with a huge logit to be right."""
    if not hasattr(exact, "logits"):
        return False
    least = math.log(torch.finfo(torch.promote_types(program.dtype, torch.float32)).tiny)
    return bool(((exact.logits < least) & (exact.probs > 0)).any())


def check_values(program, sides, tally):
    exact = sides["exact"]
    questions = {name: member(name) for name in program.family.members}
    questions["log_prob"] = scoring(program, exact)
    questions["kl_divergence"] = diverging(program, exact)
    names = program.allowed(questions)
    for name in program.random.sample(names, min(len(names), 4)):
        question = questions[name]
        ours, theirs, right = (question(side, sides[side]) for side in SIDES)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{program}\n{name}"
        if name == "kl_divergence" and program.extreme and underflows(program, exact):
            assert not ours.isnan().any(), program
            continue
        assert program.is_close(ours, right), f"{program}\n{name}: {ours} is not {right}"
        tally[program.is_close(theirs, right)] += 1
    draws = sides["ours"].sample((DRAWS,))
    assert draws.shape == (DRAWS, *exact.batch_shape, *exact.event_shape), program
    assert exact.is_typical(draws), program


@each_family_and_dtype
def test_every_member_follows_the_parameters(family, dtype):
    tally = Counter()
    for seed in range(PROGRAMS):
        program = Program(family, dtype, seed)
        name = program.choose(program.family.parameters)
        values = program.values(name)
        sides = {side: program.construct(side, name, given(side, values)) for side in SIDES}
        for _ in range(program.random.randrange(4)):
            program.choose(STEPS)(program, sides)
            if program.random.random() < 0.3:
                check_values(program, sides, tally)
        check_values(program, sides, tally)
    # The twin is checked in its turn: torch is right in most programs.
    # Without assignments, more of them write, which torch's class does not follow.
    assert tally[True] > (0.5 if "assignment" in program.family.lacks else 1.5) * tally[False], (
        tally
    )


@each_family_and_dtype
def test_an_expansion_or_a_copy_follows_changes_in_place_but_not_assignments(family, dtype):
    for seed in range(PROGRAMS // 4):
        program = Program(family, dtype, seed)
        name = program.choose(program.family.parameters)
        values, later, unseen = (program.values(name) for _ in range(3))
        if (values == later).all(-1).any():
            continue
        how = program.choose([lambda x: x.expand(x.batch_shape), copy.copy])
        firsts = {side: program.construct(side, name, given(side, values)) for side in SIDES[:2]}
        sides = {side: how(first) for side, first in firsts.items()}
        for first in firsts.values():
            getattr(first, name).copy_(later)
            if "assignment" not in program.family.lacks:
                setattr(first, name, unseen)
        sides["exact"] = program.construct("exact", name, later.double())
        check_values(program, sides, Counter())


# Ways to differentiate a scalar function at `x`. Those of second order go along `direction`.


def backward(function, x, direction):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


def func_grad(function, x, direction):
    return func.grad(function)(x)


def mapped_grad(function, x, direction):
    return func.vmap(func.grad(function))(x[None])[0]


def backward_of_map(function, x, direction):
    return backward(lambda x: func.vmap(function)(x[None])[0], x, direction)


def jacfwd(function, x, direction):
    return func.jacfwd(function)(x)


def dual(function, x, direction):
    with forward_ad.dual_level():
        units = torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape)
        duals = [function(forward_ad.make_dual(x, unit.clone())) for unit in units]
        return torch.stack([forward_ad.unpack_dual(y).tangent for y in duals]).view_as(x)


def double_backward(function, x, direction):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(x), x, create_graph=True)
    along = (gradient * direction).sum() + 0 * x.nan_to_num(0, 0, 0).sum()
    return torch.autograd.grad(along, x)[0]


def forward_over_reverse(function, x, direction):
    return func.jvp(func.grad(function), (x,), (direction,))[1]


def forward_over_forward(function, x, direction):
    return func.jacfwd(lambda x: func.jvp(function, (x,), (direction,))[1])(x)


FIRST_ORDER = [backward, backward, func_grad, mapped_grad, backward_of_map, jacfwd, dual]
SECOND_ORDER = [double_backward, forward_over_reverse, forward_over_forward]


def changing(program, first, mode):
    """A differentiable change that the function makes to the distribution it has constructed."""
    how = program.choose(["nothing", "read", "assign", "scale"])
    name = program.choose(program.family.parameters)

    def change(side, distribution, x):
        if how == "read":
            getattr(distribution, name)
        elif how == "assign":
            setattr(distribution, first, x * 1)
        elif how == "scale" and not program.extreme:
            factor = 1 + x.cos() / 4
            if (
                side != "exact"
                and mode is forward_over_forward
                and "assignment" in program.family.lacks
            ):
                getattr(distribution, name).copy_(getattr(distribution, name).clone() * factor)
            elif side == "exact" or mode is forward_over_forward:  # There torch has no mul_.
                setattr(distribution, name, getattr(distribution, name) * factor)
            else:
                getattr(distribution, name).mul_(factor)

    return change


def differentiate(program):
    """The derivative by side, the point, its masks, the exact results there, and the mode."""
    name = program.choose(program.family.parameters)
    values = program.values(name)
    mode = program.choose(FIRST_ORDER + SECOND_ORDER)
    exact, change = program.construct("exact", name, values.double()), changing(program, name, mode)
    questions = [scoring, scoring, diverging]
    if "entropy" in program.family.members:
        questions.append(lambda *_: member("entropy"))
    question = program.choose(questions)(program, exact)
    result = question("exact", exact)
    weights, direction = program.noise(result.shape), program.noise(values.shape)

    def derivative(side):
        def function(x):
            distribution = program.construct(side, name, x * 1)
            change(side, distribution, x)
            return (question(side, distribution).double() * weights).sum()

        # The twin calls mpmath, which only plain autograd allows.
        plain = backward if mode in FIRST_ORDER else double_backward
        how = plain if side == "exact" else mode
        return how(function, given(side, values), given(side, direction))

    found = {side: derivative(side) for side in ("ours", "exact")}
    try:
        found["theirs"] = derivative("theirs")
    except RuntimeError:  # It changes in place what it has saved, or what vmap has not mapped.
        found["theirs"] = torch.full_like(values, math.nan)
    return found, values, values == program.family.parameters[name].mask, result, mode


@each_family_and_dtype
def test_derivatives_are_right_and_are_finite_wherever_torchs_are(family, dtype):
    tally = Counter()
    for seed in range(PROGRAMS):
        program = Program(family, dtype, seed)
        found, values, masked, result, mode = differentiate(program)
        ours, theirs, right = (found[side] for side in SIDES)
        message = f"{program}\nours {ours}\ntheirs {theirs}\nexact {right}"
        # These are within a factor of 1e6 of the ends of the range that we work in.
        wide = torch.finfo(torch.promote_types(dtype, torch.float32))
        tiny = ~masked & (values != 0) & (values.abs() < 1e6 * wide.tiny)
        huge = result.nan_to_num(0, 0, 0).abs().max() > wide.max / 1e6 or right.isnan().any()
        # The manual says where a second derivative may still overflow.
        is_tame = mode is double_backward and "total_count" not in program.family.fixed
        excused = tiny.any() or huge or (dtype is torch.float16 and not is_tame)
        # torch's logsumexp has no derivative where every part of a mixture is impossible.
        is_void = "mixed" in program.log and result.isneginf().any() and right.isnan().any()
        # Only a plain backward pass caps a slope that is past the range, as 1 / p may be.
        least = wide.tiny ** (1 if mode in FIRST_ORDER else 0.5)
        is_steep = (~masked & (values != 0) & (values.abs() < least)).any()
        overflows = (right.abs() > torch.finfo(dtype).max / 16).any()
        overflows |= is_steep and mode is not backward
        if not (is_void or overflows) and (
            mode in FIRST_ORDER or not (program.extreme and excused)
        ):
            assert (ours.isfinite() | ~theirs.isfinite()).all(), message
        # At a mask the derivative is a matter of convention, and for a rate it may be infinite.
        judged = ~masked & ~tiny & (ours.isfinite() | ~masked.any())
        tame = result.abs().max() < 1e4 and right.abs().max() < torch.finfo(dtype).max / 1e3
        # A mixture subtracts scores that were rounded to half precision.
        tame &= not ("mixed" in program.log and dtype.itemsize == 2 and result.abs().max() > 30)
        if program.extreme and not (tame and mode in FIRST_ORDER):
            continue
        if judged.any():
            scale = 1 + 4 * right[judged].abs().max()
            assert program.is_close(ours[judged], right[judged], scale), message
            tally[program.is_close(theirs[judged], right[judged], scale)] += 1
    assert tally[True] > tally[False] / 3, tally
