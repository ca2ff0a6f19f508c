"""Registering a KL divergence, so that either side may be of torch's class."""

import itertools
from collections.abc import Callable

from torch import distributions

from torchmx._torch.compat import Function


def divergence_of(first: type, second: type) -> Callable[[Function], Function]:
    """For each pair of these classes or torch's of the same names, but for torch's own pair."""
    theirs = [getattr(distributions, kind.__name__) for kind in (first, second)]
    pairs = set(itertools.product((first, theirs[0]), (second, theirs[1]))) - {tuple(theirs)}

    def register(function: Function) -> Function:
        for pair in pairs:
            distributions.register_kl(*pair)(function)
        return function

    return register
