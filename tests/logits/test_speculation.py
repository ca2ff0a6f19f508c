"""The decoding guide's speculative decoding, run as it is printed there."""

import ast
import functools
from types import SimpleNamespace

import pytest
import scipy.stats
import torch

import torchmx
from tests import oracles
from tests.support import ROOT
from tests.test_docs import programs_on
from torchmx.random import fold_in, key

SETTINGS = {"temperature": 0.8, "top_p": 0.95}


@functools.cache
def guide():
    """The functions that the guide's section defines."""
    programs = programs_on((ROOT / "docs/guides/decoding.md").read_text("utf-8"))
    tree = ast.parse(next(code for code, _ in programs if "def speculate" in code))
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    names = {"torch": torch, "torchmx": torchmx, "random": torchmx.random}
    exec(compile(tree, "decoding.md", "exec"), names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize("lookahead", [0, 1, 4])
@pytest.mark.parametrize("noise", [0, 0.5, 10])
def test_the_text_is_that_of_a_plain_loop_whatever_the_draft(noise, lookahead):
    table, expected = 2 * torch.randn(300, 300), [5, 0]
    for position in range(2, 150):
        options = {**SETTINGS, "replacement": False, "key": fold_in(key(1), position)}
        expected.append(torchmx.sample_categorical(table[expected[-1]], **options).item())
    target, draft = map(guide().bigram_model, (table, table + noise * torch.randn(300, 300)))
    assert guide().speculate(target, draft, [5, 0], 150, key(1), lookahead) == expected


def test_guesses_are_accepted_at_the_exact_rate_of_a_shared_race():
    target, count = 2 * torch.randn(300), 20000
    pair = target, target + 0.7 * torch.randn(300)
    p, q = (torch.as_tensor(oracles.filtered_log_probs(x, **SETTINGS)).exp() for x in pair)
    # With shared exponential noise, j wins both races with chance 1 / sum_i max(p_i/p_j, q_i/q_j).
    both = (p > 0) & (q > 0)
    rate = (1 / torch.maximum(p / p[both, None], q / q[both, None]).sum(1)).sum().item()
    assert 0.85 < rate / torch.minimum(p, q).sum() < 1  # Of rejection sampling's rate.

    def pvalue(first, second):
        accepted = (torch.as_tensor(first) == torch.as_tensor(second)).sum().item()
        return scipy.stats.binomtest(accepted, count, rate).pvalue

    rows, keys = [x.expand(count, -1) for x in pair], fold_in(key(2), torch.arange(count))
    # A correct sampler fails once in a million seeds. The default method must fail.
    assert pvalue(*(guide().draw(x, key(2), 0) for x in rows)) > 1e-6
    assert pvalue(*(torchmx.sample_categorical(x, key=keys, **SETTINGS) for x in rows)) < 1e-6
