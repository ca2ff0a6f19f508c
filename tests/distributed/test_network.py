"""Sharded layers whose ranks are on hosts of their own, with 5 ms of delay on each link."""

import pytest

from tests.distributed import network
from tests.distributed.ranks import Ranks
from tests.distributed.test_sharded_layer_state import load_and_train, train_and_save
from tests.distributed.test_sharded_layers import assert_trains_alike


@pytest.mark.slow
def test_a_run_across_a_slow_network_is_the_same_and_fails_when_that_is_cut(tmp_path):
    if not network.is_possible():
        pytest.skip("this user cannot make network namespaces")
    ranks, run = Ranks(3, timeout=20, delay=0.005), ("collection", "Adagrad")

    def failures(*call):
        return [failure for _, failure, _ in ranks.outcomes(*call, deadline=200)]

    try:
        assert failures(assert_trains_alike, *run) == [None] * 3
        assert failures(train_and_save, *run, tmp_path) == [None] * 3
        assert failures(load_and_train, *run, tmp_path) == [None] * 3
        assert ranks.switch.packets > 1000
        ranks.switch.stop()
        assert all("Timed out" in x for x in failures(train_and_save, *run, tmp_path / "cut"))
    finally:
        ranks.close()
