"""The log-probabilities of counts, and what else their classes need of a kernel.

Each function here is the `smooth` of a `Fused`. Values that would make a derivative NaN are
replaced with harmless ones.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from torchmx._native.constants import FROM_LOGITS, NEGATIVE
from torchmx._ops.elementwise.formula import Formula
from torchmx._ops.elementwise.fused import Fused
from torchmx._ops.shards import LocalRows, is_sharded


def finite_log(x: Tensor) -> Tensor:
    """At 0 it is 0, with no derivative."""
    return x.masked_fill(x == 0, 1).log()


def _finite(logits: Tensor) -> Tensor:
    return logits.clamp(-1e290, 1e290)


def _log_factorial(k: Tensor) -> Tensor:
    return (k.masked_fill(k < 0, 0) + 1).lgamma()


def _poisson(rate: Tensor, k: Tensor, options: int) -> Tensor:
    return k * finite_log(rate) - rate - _log_factorial(k)


def _poisson_divergence(a: Tensor, b: Tensor, options: int) -> Tensor:
    return (a * (finite_log(a) - finite_log(b)) - (a - b)).masked_fill((b == 0) & (a > 0), 0)


def _category(x: Tensor, total: Tensor, k: Tensor, options: int) -> Tensor:
    p, log_p = (x.exp(), _finite(x)) if options & FROM_LOGITS else (x, finite_log(x))
    return k * (log_p + finite_log(total)) - total * p - _log_factorial(k)


def _category_divergence(log_p: Tensor, log_q: Tensor, options: int) -> Tensor:
    p, q = log_p.exp(), log_q.exp()
    apart = (_finite(log_p) - _finite(log_q)).masked_fill(p == 0, 0)
    return (p * apart + q - p).masked_fill(log_q.isneginf() & (p > 0), 0)


def _trials(total: Tensor, x: Tensor, k: Tensor, options: int) -> Tensor:
    m = total if options & NEGATIVE else total - k
    if options & FROM_LOGITS:
        log_p, log_q = logsigmoid(_finite(x)), logsigmoid(-_finite(x))
    else:
        log_p, log_q = finite_log(x), (-x.masked_fill(x == 1, 0)).log1p()
    if options & NEGATIVE:
        start = m.masked_fill(m <= 0, 1)
        ways = (start + k.masked_fill(k < 0, 0)).lgamma() - start.lgamma()
    else:
        ways = _log_factorial(total) - _log_factorial(m)
    return (k * log_p + m * log_q + ways - _log_factorial(k)).masked_fill((k < 0) | (m < 0), 0)


poisson = Fused("poisson_log_prob", ("rate", "value"), 1, _poisson)
poisson_divergence = Fused("poisson_divergence", ("first", "second"), 2, _poisson_divergence)
category = Fused("category_log_prob", ("parameter", "total", "value"), 1, _category)
category_divergence = Fused("category_divergence", ("first", "second"), 2, _category_divergence)
trials = Fused("trials_log_prob", ("total_count", "parameter", "value"), 2, _trials)

_exp = Formula("exp", ("logits",), is_wide=True)


def exact_exp(logits: Tensor) -> Tensor:
    """In float64, with the same bits on every device and no gradient."""
    logits = logits.detach()
    if not is_sharded(logits):
        return _exp(logits)[0]
    rows = LocalRows("sample", logits, logits.dim())
    return rows.whole(exact_exp(rows.of(logits, logits.dim())))
