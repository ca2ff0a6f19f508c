"""Samplers that make each draw from its own parameters, and their log-probabilities."""

from torchmx._ops.elementwise import cdfs, densities, log_probs
from torchmx._ops.elementwise.beta import BETA
from torchmx._ops.elementwise.counts import (
    BINOMIAL,
    GENERALIZED_NEGATIVE_BINOMIAL,
    NEGATIVE_BINOMIAL,
    POISSON,
)
from torchmx._ops.elementwise.dirichlet import DIRICHLET
from torchmx._ops.elementwise.exponential import EXPONENTIAL
from torchmx._ops.elementwise.gamma import GAMMA, LOG_GAMMA
from torchmx._ops.elementwise.normal import NORMAL
from torchmx._ops.elementwise.uniform import UNIFORM

__all__ = [
    "BETA",
    "BINOMIAL",
    "DIRICHLET",
    "EXPONENTIAL",
    "GAMMA",
    "GENERALIZED_NEGATIVE_BINOMIAL",
    "LOG_GAMMA",
    "NEGATIVE_BINOMIAL",
    "NORMAL",
    "POISSON",
    "UNIFORM",
    "cdfs",
    "densities",
    "log_probs",
]
