"""Helpers for tests that run on every rank."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist


def place():
    return dist.get_rank(), dist.get_world_size()


def from_all(value):
    """Each rank's value, in rank order."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def contents(table):
    return dict(zip(*(column.tolist() for column in table.export()), strict=True))


@contextlib.contextmanager
def bytes_sent():
    """A list that gets the bytes that each `all_to_all` sends from this rank to others."""
    sizes, original = [], dist.all_to_all_single

    def counting(output, tensor, coming=None, leaving=None, *, group):
        kept = leaving[dist.get_rank()] if leaving else tensor.nbytes // dist.get_world_size()
        sizes.append(tensor.nbytes - kept)
        return original(output, tensor, coming, leaving, group=group)

    with mock.patch.object(dist, "all_to_all_single", counting):
        yield sizes


def collectives_in(function):
    """The name and input shapes of each collective that gloo runs for a call."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    return [(x.name, x.input_shapes) for x in profile.events() if x.name.startswith("gloo:")]
