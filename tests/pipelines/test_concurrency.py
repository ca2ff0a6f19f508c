"""Calls from Python threads and from DataLoader workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader, Dataset

from tests.pipelines.cases import KeyedAndKeyless, make_inputs
from tests.pipelines.support import assert_fresh_draws, assert_match


class Results(Dataset):
    """Neighbours have equal inputs, so only randomness tells their keyless results apart."""

    def __init__(self, pipeline, device):
        self.program = KeyedAndKeyless(pipeline, device)
        # Large enough for kernels to use torch's thread pool.
        self.inputs = [make_inputs(device, 2000, 40, seed) for seed in range(2)]
        self.expected = [self.program(inputs)[0] for inputs in self.inputs]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.program(self.inputs[index // 2])

    def check(self, items):
        for index, expected in enumerate(self.expected):
            (first, first_draws), (second, second_draws) = items[2 * index : 2 * index + 2]
            assert_match(first, expected)
            assert_match(second, expected)
            assert_fresh_draws(first_draws, second_draws, expected)


def test_threads_that_share_inputs_and_tables(real_device, set_threads):
    set_threads(2)
    results = Results("threads", real_device)
    with ThreadPoolExecutor(len(results)) as pool:
        for _ in range(3):
            results.check(list(pool.map(results.__getitem__, range(len(results)))))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(start, set_threads):
    set_threads(2)  # A fork inherits a thread pool that has been used, without its threads.
    results = Results("workers", "cpu")
    loader = DataLoader(results, None, num_workers=2, multiprocessing_context=start, timeout=300)
    results.check(list(loader))
