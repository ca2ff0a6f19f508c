"""Tests that uniform permutations pass. Each gives its p-values."""

import numpy as np
import scipy.sparse
import scipy.stats
import torch

from tests import oracles


def pair_tallies(at, n):
    """For places that share a half of the cipher, which is where a weak one shows.

    `at(index)` gives those places of many permutations. Each tally comes with its probabilities.
    """
    half = 1 << (n - 1).bit_length() // 2
    first, *others = at(torch.tensor([0, 1, half // 2, half, n // 2 // half * half])).numpy().T
    sizes = np.diff([min(-(-n // 32) * i, n) for i in range(33)]) / n
    in_class = np.array([(n - i + 31) // 32 for i in range(32)]) / n
    for second in others:
        for digit, shares in ((lambda x: x // -(-n // 32), sizes), (lambda x: x % 32, in_class)):
            both = (np.outer(shares, shares) - np.diag(shares) / n) * (n / (n - 1))
            yield np.bincount(digit(first) * 32 + digit(second), minlength=1024), both.ravel()
        if n < 2**20:
            yield (
                np.bincount((second - first) % n - 1, minlength=n - 1),
                np.full(n - 1, 1 / (n - 1)),
            )


def pair_pvalues(at, n):
    return [oracles.chi_square_pvalue(*tally) for tally in pair_tallies(at, n)]


def whole_pvalues(orders):
    """Of the parities, and the totals of fixed points, cycles and ascents."""
    (count, n), orders = orders.shape, orders.numpy()
    targets = (orders + np.arange(count)[:, None] * n).ravel()
    graph = scipy.sparse.csr_array((np.ones(count * n), targets, np.arange(count * n + 1)))
    labels = scipy.sparse.csgraph.connected_components(graph)[1]
    cycles = np.bincount(np.unique(labels, return_index=True)[1] // n)
    shares = 1 / np.arange(1, n + 1)
    moments = [
        (cycles % 2, 0.5, 0.25),
        ((orders == np.arange(n)).sum(1), 1, 1),
        (cycles, shares.sum(), (shares - shares**2).sum()),
        ((np.diff(orders) > 0).sum(1), (n - 1) / 2, (n + 1) / 12),
    ]
    scores = [(x.mean() - mean) / (variance / count) ** 0.5 for x, mean, variance in moments]
    return [2 * scipy.stats.norm.sf(abs(z)) for z in scores]
