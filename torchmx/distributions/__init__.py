"""Subclasses of torch's distributions, with our samplers and accurate members."""

from torchmx.distributions._binomials import Binomial, NegativeBinomial
from torchmx.distributions._categorical import Categorical
from torchmx.distributions._dirichlet import Beta, Dirichlet
from torchmx.distributions._gamma import Gamma
from torchmx.distributions._multinomial import Multinomial
from torchmx.distributions._normal import Normal
from torchmx.distributions._poisson import Poisson
from torchmx.distributions._wrappers import Independent, TransformedDistribution

__all__ = [
    "Beta",
    "Binomial",
    "Categorical",
    "Dirichlet",
    "Gamma",
    "Independent",
    "Multinomial",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "TransformedDistribution",
]

for _name in __all__:  # Pickles name this module, which is public and will stay.
    globals()[_name].__module__ = __name__
