"""Runs a test on the ranks of a process group: real processes, with gloo on loopback."""

import datetime
import functools
import inspect
import io
import multiprocessing
import multiprocessing.connection
import multiprocessing.reduction
import os
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

from tests.distributed import network

# Ranks are forked from one process that has done the slow imports, so a pool starts quickly.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torchmx", "torch.distributed.checkpoint", "torch._dynamo"])
_pools = {}


def _send(pipe, value):
    # Not by the pipe's own pickling, which would move tensors to shared memory.
    buffer = io.BytesIO()
    torch.save(value, buffer)
    pipe.send_bytes(buffer.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def _serve(pipe, rank, size, store, timeout, environment, is_apart):
    os.environ.update(environment, GLOO_SOCKET_IFNAME=network.LINK if is_apart else "lo")
    if is_apart:
        multiprocessing.reduction.send_handle(pipe, network.move_to_own_host(rank), None)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=timeout),
    )
    while True:
        try:
            function, arguments, keywords = _receive(pipe)
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            _send(pipe, (None, inspect.unwrap(function)(*arguments, **keywords)))
        except BaseException:
            _send(pipe, (traceback.format_exc(), None))


class Ranks:
    """The processes of a default group, whose collectives give up after `timeout` seconds.

    With a `delay`, each is on a host of its own, whose packets take so many seconds.
    """

    def __init__(self, size, timeout=300, delay=None):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, f"{self._folder.name}/store", timeout, {**os.environ})
            arguments += (delay is not None,)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self.switch = None
        if delay is not None:
            ends = [multiprocessing.reduction.recv_handle(pipe) for pipe in self._pipes]
            self.switch = network.Switch(ends, delay)

    def outcomes(self, function, *arguments, deadline=600, **keywords):
        """Yield `(rank, failure, result)` as ranks finish. A failure is text, or None."""
        for pipe in self._pipes:
            _send(pipe, (function, arguments, keywords))
        waiting, end = list(self._pipes), time.monotonic() + deadline
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(end - time.monotonic(), 0))
            pipe = (ready or waiting)[0]
            waiting.remove(pipe)
            try:
                outcome = _receive(pipe) if ready else (f"It hung for {deadline} s.", None)
            except (EOFError, ConnectionError):
                outcome = ("It died.", None)
            yield (self._pipes.index(pipe), *outcome)

    def close(self):
        if self.switch:
            self.switch.stop()
            for end in self.switch.ends:
                os.close(end)
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def run(size, function, *arguments, **keywords):
    """Call a module's function on `size` ranks, and return their results in rank order.

    The processes serve later calls too, unless one fails: the others may then be left waiting.
    """
    pool = _pools.pop(size, None) or Ranks(size)
    results = [None] * size
    try:
        for rank, failure, result in pool.outcomes(function, *arguments, **keywords):
            if failure:
                pytest.fail(f"Rank {rank} of {size}: {failure}", pytrace=False)
            results[rank] = result
    except BaseException:
        pool.close()
        raise
    _pools[size] = pool
    return results


def on_ranks(*sizes):
    """Run a test's body on every rank, once for each world size. Its arguments are pickled."""

    def decorate(body):
        @functools.wraps(body)
        def test(world_size, **keywords):
            run(world_size, test, **keywords)

        extra = inspect.Parameter("world_size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature(
            [extra, *inspect.signature(body).parameters.values()]
        )
        return pytest.mark.parametrize("world_size", sizes)(test)

    return decorate


def close_pools():
    while _pools:
        _pools.popitem()[1].close()
