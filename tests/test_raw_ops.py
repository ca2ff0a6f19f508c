"""Bad arguments that tests/fuzz/test_ops.py would not find, passed straight to the ops."""

import pytest
import torch

from torchmx.random import key

ops = torch.ops.torchmx


def test_a_tensor_whose_storage_was_freed_is_refused(device):
    lam = torch.ones(1000, device=device)
    lam.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="needs 4000 bytes of storage"):
        ops._poisson(lam, key(0, device), [], "float32", True)


def test_a_row_number_out_of_range_is_refused():
    keys = torch.arange(5)
    slots = ops.hash_table_build(keys, None, 1)
    with pytest.raises(ValueError, match="position 0 has row 4, but rows has 3"):
        ops.hash_table_lookup(slots, keys.flip(0), torch.zeros(2), torch.zeros(3, 2))
    slots[1:] = 99
    with pytest.raises(ValueError, match="damaged"):
        ops.hash_table_lookup(slots, keys + 1000, torch.zeros(2), torch.zeros(3, 2))


def test_a_wrong_default_is_compared_with_one_row():
    keys = torch.arange(5)
    with pytest.raises(ValueError, match=r"one row, torch.float32 of shape \(2,\), but .* \(3,\)"):
        ops.hash_table_lookup(ops.hash_table_build(keys), keys, torch.zeros(3), torch.zeros(5, 2))


def test_a_table_with_no_empty_slot_or_no_header_is_refused():
    slots = ops.hash_table_build(torch.arange(50), None, 1)
    slots[1:] = 99
    with pytest.raises(ValueError, match="damaged"):
        ops.hash_table_contains(slots, torch.arange(1000, 1100))
    with pytest.raises(ValueError, match="not from hash_table_build"):
        ops.hash_table_contains(torch.zeros(4, 8, dtype=torch.int64), torch.arange(3))


def test_keys_made_to_collide_under_a_known_seed_are_refused(device):
    def hash_of(key):  # That of csrc/tables/slots.h.
        high, low = divmod(key * 0x9E3779B97F4A7C15, 2**64)
        return (high ^ low) * 0xD6E8FEB86659FD93 % 2**64

    keys = [key for key in range(200000) if hash_of(key) < 2**59]
    with pytest.raises(ValueError, match="collide under seed 0"):
        ops.hash_table_build(torch.tensor(keys, dtype=torch.uint64, device=device), None, 0)
