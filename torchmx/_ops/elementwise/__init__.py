"""Samplers that make each draw from its own parameters, and their log-probabilities."""

from torchmx._ops.elementwise import cdfs, densities, dropout, log_probs
from torchmx._ops.elementwise.beta import BETA
from torchmx._ops.elementwise.counts import (
    BERNOULLI,
    BINOMIAL,
    GENERALIZED_NEGATIVE_BINOMIAL,
    INTEGERS,
    NEGATIVE_BINOMIAL,
    POISSON,
)
from torchmx._ops.elementwise.dirichlet import DIRICHLET
from torchmx._ops.elementwise.exponential import EXPONENTIAL
from torchmx._ops.elementwise.gamma import GAMMA, LOG_GAMMA
from torchmx._ops.elementwise.normal import NORMAL
from torchmx._ops.elementwise.truncated_normal import TRUNCATED_NORMAL
from torchmx._ops.elementwise.uniform import UNIFORM

__all__ = [
    "BERNOULLI",
    "BETA",
    "BINOMIAL",
    "DIRICHLET",
    "EXPONENTIAL",
    "GAMMA",
    "GENERALIZED_NEGATIVE_BINOMIAL",
    "INTEGERS",
    "LOG_GAMMA",
    "NEGATIVE_BINOMIAL",
    "NORMAL",
    "POISSON",
    "TRUNCATED_NORMAL",
    "UNIFORM",
    "cdfs",
    "densities",
    "dropout",
    "log_probs",
]
