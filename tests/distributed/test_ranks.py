"""The harness itself: a rank that fails, dies or hangs must fail its test."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import on_ranks, run


@on_ranks(1, 2, 3)
def test_ranks_form_a_group():
    total = torch.tensor(2 ** dist.get_rank())
    dist.all_reduce(total)
    assert total == 2 ** dist.get_world_size() - 1


def misbehave(how):
    if dist.get_rank() == 0:
        return
    if how == "died":
        os._exit(1)
    if how == "hung":
        threading.Event().wait()
    raise ZeroDivisionError


@pytest.mark.parametrize("how", ["died", "hung", "ZeroDivisionError"])
def test_a_rank_that_misbehaves_fails_the_test(how):
    assert run(2, dist.get_rank) == [0, 1]
    with pytest.raises(pytest.fail.Exception, match=how):
        run(2, misbehave, how, deadline=1 if how == "hung" else 600)
