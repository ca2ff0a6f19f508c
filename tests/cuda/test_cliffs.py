"""No shape or input leaves a call's work to a small part of the card.

The counts are of the instructions that warps execute on the PTX runner.
"""

import re

import pytest
import torch

import torchmx
from scripts import nvcc
from tests.cuda import sweep
from tests.cuda.ptx import build
from tests.cuda.ptx.profile import VOCABULARY, launches_of
from tests.cuda.ptx.registers import usage_of_kernels

pytestmark = pytest.mark.ptx


@pytest.mark.parametrize("family", sweep.FAMILIES, ids=lambda family: family.__name__)
def test_no_block_does_far_more_than_its_share(family, request):
    calls = 8 * (request.config.getoption("fuzz") or 1)
    assert not sweep.overloaded(family, calls)


def flat_top_p():
    torchmx.sample_categorical(torch.zeros(VOCABULARY), top_p=0.9)


def race_into_masked_logits():
    logits = torch.full((VOCABULARY,), -1e9).index_fill(0, torch.arange(5), 0)
    torchmx.sample_categorical(logits, 20, replacement=False)


def many_without_replacement():
    torchmx.multinomial(torch.rand(100_000), 4096)


def few_wide_rows():
    ids = torch.arange(256)
    torchmx.HashTable(torchmx.TensorInitializer(ids, torch.rand(256, 1024)), 0).lookup(ids)


def many_short_races():
    torchmx.multinomial(torch.rand(2315, 28), 2)


@pytest.mark.parametrize(
    "call",
    [
        flat_top_p,
        race_into_masked_logits,
        many_without_replacement,
        few_wide_rows,
        many_short_races,
    ],
)
def test_the_work_is_spread_over_the_card(call):
    block = sweep.busiest_block(call)
    assert block.work < 4 * block.share


def test_the_largest_top_k_that_is_left_to_one_block_does_not_overload_it():
    logits = torch.randn(2**20)
    block = sweep.busiest_block(lambda: torchmx.sample_categorical(logits, top_k=1024))
    assert not block.is_overloaded()


def test_top_p_has_no_step_from_one_length_of_row_to_the_next():
    """A call lasts as long as the longest warp of each launch, on a card that is not full."""

    def longest_path(categories):
        logits = 3 * torch.randn(32, categories)
        launches = launches_of(lambda: torchmx.sample_categorical(logits, top_p=0.9))
        return sum(launch.work.max() for launch in launches)

    # The method changes after 16, and the multinomial kernels' after 64.
    paths = [*map(longest_path, (16, 17, 32, 64, 65, 96, 97))]
    assert max(paths) < 1.5 * min(paths)


def test_a_warp_loads_the_values_of_a_frequent_key_together():
    table, count = torchmx.MutableHashTable(torch.int64, torch.float32, 0), 20_000
    launches = launches_of(lambda: table.add(torch.zeros(count).long(), torch.rand(count)))
    (adding,) = (launch for launch in launches if launch.name == "add_sorted_rows")
    # A thread by itself would make two loads for each value.
    assert adding.count(lambda instruction: instruction.opcode.startswith("ld.global")) < count / 4


@pytest.mark.parametrize(("categories", "launches"), [(1000, 1), (VOCABULARY, 3)])
def test_counts_take_few_launches(categories, launches):
    assert len(launches_of(lambda: torchmx.sample_counts(50, torch.rand(categories)))) == launches


@pytest.mark.slow
def test_gammas_run_at_half_occupancy_and_no_kernel_spills_much():
    if "release 13.0" not in nvcc.run([build.compiler(), "--version"]):
        pytest.skip("the registers were fitted with nvcc 13.0")
    usage = usage_of_kernels()
    of_gammas = {name for name in usage if re.match(r"draw_elements<\w*(Gamma|Beta|Binom)", name)}
    assert max(usage[name].registers for name in of_gammas) <= 64
    # These spill where they make the few draws that the first attempt has left.
    assert max(usage[name].spilled for name in of_gammas) <= 128
    assert not {name: own for name, own in usage.items() if own.spilled and name not in of_gammas}
