"""Tables in checkpoints, pickles, copies and casts."""

import copy
import io
import json
import pickle
import shutil
import struct
import zlib

import pytest
import torch
from torch import nn

from tests.support import DATA, assert_same
from tests.tables import fixtures, stored_run
from torchmx import HashTable, MutableHashTable, TensorInitializer, portable
from torchmx._state.packed_state import pack, unpack
from torchmx.nn import HashEmbedding, IntegerLookup


def model_with(keys, values, device="cpu"):
    table = HashTable(TensorInitializer(keys, values), default_value=0)
    return nn.Sequential(table, nn.Embedding(10, 2)).to(device)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def with_arrays(table, **changes):
    """The table's state, with some arrays replaced, or left out for None."""
    arrays = unpack("test", table.state_dict()["_extra_state"]) | changes
    return pack({name: x for name, x in arrays.items() if x is not None}, "cpu")


def laid_out(index, *arrays, version=1):
    """A state, written from the manual's description."""
    text = index if isinstance(index, bytes) else json.dumps(index).encode()
    data = b"".join(piece + bytes(-len(piece) % 16) for piece in (text, *arrays))
    data = struct.pack("<qII", version, len(text), zlib.crc32(data)) + data
    return torch.tensor(list(data), dtype=torch.uint8)


INDEX = {"initialized": ["bool", []], "keys": ["int64", [2]], "values": ["int64", [2]]}
ARRAYS = [b"\1", struct.pack("<qq", -4, 9), struct.pack("<qq", 2, 1)]


def test_the_state_is_a_version_and_the_sorted_entries_and_is_saved_as_a_plain_tensor(device):
    state = model_with([9, -4], [1, 2], device)[0].state_dict()
    assert_same(state, {"_extra_state": laid_out(INDEX, *ARRAYS, version=3)})
    assert type(saved_and_loaded(state)["_extra_state"]) is torch.Tensor
    assert b"torchmx" not in pickle.dumps(state)


def test_a_layer_adds_its_settings():
    settings = b'{"num_oov_indices": 1, "mask_token": null, "invert": false}'
    index = INDEX | {"settings": ["uint8", [len(settings)]]}
    expected = laid_out(index, *ARRAYS, settings, version=3)
    assert_same(IntegerLookup([9, -4]).state_dict(), {"table._extra_state": expected})


@pytest.mark.parametrize("step", [1, 2])
def test_a_state_may_lie_anywhere_in_memory(step):
    state, table = laid_out(INDEX, *ARRAYS), MutableHashTable(torch.int64, torch.int64, 0)
    moved = torch.empty(2 * len(state) + 1, dtype=torch.uint8)[1::step][: len(state)].copy_(state)
    table.load_state_dict({"_extra_state": moved})
    assert table([9, -4]).tolist() == [1, 2]


@pytest.mark.parametrize("keys", [[], [5], [40, 30, 20, 10]])
def test_a_checkpoint_brings_its_vocabulary_to_a_table_of_any_size_or_order(keys, device):
    saved = model_with([10, 20, 30, 40], [1, 2, 3, 4])
    model = model_with(keys, list(range(1, len(keys) + 1)), device)
    model.load_state_dict(saved_and_loaded(saved.state_dict()))
    ids = torch.tensor([40, 5, 10, 20])
    assert_same(model(ids.to(device)), saved(ids))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (laid_out(INDEX, *ARRAYS, version=99), "format version is 99.*upgrade torchmx"),
        (laid_out(INDEX, *ARRAYS)[:-1], "damaged.*need 144 bytes, and it has 143"),
        (laid_out(INDEX, *ARRAYS)[:9], "only 9 bytes"),
        (laid_out(INDEX, *ARRAYS, b"more"), "16 bytes follow"),
        (laid_out(INDEX, *ARRAYS).half(), "must be a dense vector of uint8"),
        (laid_out(INDEX, *ARRAYS).to("meta"), "with data"),
        (laid_out(b"[" * 10**5), "damaged"),
        (laid_out([1]), "damaged"),
        (laid_out(INDEX | {"settings": ["uint8", [1]]}, *ARRAYS, b"1"), "damaged: its settings"),
        (laid_out(INDEX | {"keys": ["int64", [-2, -1]]}, *ARRAYS), "damaged"),
        (laid_out(INDEX | {"keys": ["int64", [2**70]]}, *ARRAYS), "damaged"),
        (laid_out(INDEX | {"keys": ["qint32", [4]]}, *ARRAYS), "damaged"),
        ([1, 2], "must be a dense vector"),
        ({"keys": torch.tensor([1.0, 2.0])}, "the state maps torch.float32 to torch.int64"),
        ({"keys": torch.tensor([1, 1])}, "the key 1 is given two values"),
        ({"keys": torch.tensor(1)}, r"keys must have shape \(n,\).* they have \(\)"),
        ({"values": torch.arange(3)}, r"they have \(2,\) and \(3,\)"),
        ({"values": torch.ones(2, 2).long()}, r"they have \(2,\) and \(2, 2\)"),
        ({"initialized": torch.tensor(False)}, "initialized is False, and there are 2 keys"),
        ({"initialized": torch.ones(2)}, "initialized must be a 0-dim bool"),
        ({"values": None}, "not the state of a table"),
    ],
)
def test_a_damaged_state_is_refused_and_the_table_stays(damage, message, device):
    if isinstance(damage, dict):
        damage = with_arrays(model_with([1, 2], [3, 4])[0], **damage)
    model = model_with([7], [8], device)
    with pytest.raises((ValueError, TypeError), match=f"Loading 0._extra_state: .*{message}"):
        model.load_state_dict(model.state_dict() | {"0._extra_state": damage})
    assert model[0]([7, 1]).tolist() == [8, 0]


def test_a_state_with_any_bit_flipped_is_refused():
    table, state = MutableHashTable(torch.int64, torch.int64, 0), laid_out(INDEX, *ARRAYS)
    for place in range(len(state)):
        flipped = state.clone()
        flipped[place] ^= 1 << place % 8
        with pytest.raises(ValueError, match=r"damaged|format version"):
            table.load_state_dict({"_extra_state": flipped})
    assert len(table) == 0


def test_missing_and_unexpected_keys_are_reported_as_for_any_module():
    model = model_with([7], [8])
    result = model.load_state_dict({"0.stray": torch.ones(1)}, strict=False)
    assert result.missing_keys == ["0._extra_state", "1.weight"]
    assert result.unexpected_keys == ["0.stray"]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, copy.copy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_whole_and_its_own(clone, device):
    table = HashTable(TensorInitializer([2**64 - 1, 3], [[1.5], [2.5]]), 9, name="ids").to(device)
    other = clone(table)
    table.load_state_dict(HashTable(TensorInitializer([2**63], [[0.0]]), 0).state_dict())
    assert other([2**64 - 1, 3, 2**63]).tolist() == [[1.5], [2.5], [9]]
    assert (other.name, other.default_value.device.type) == ("ids", device.type)


def test_casts_and_averaging_leave_keys_and_values_alone(device):
    table = HashTable(TensorInitializer([123456789], [123456789.5]), 0.1)
    model = nn.Sequential(table, nn.Linear(1, 1)).to(device)
    expected = table([123456789, 0])
    averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(2):
        averaged.update_parameters(model)
    assert_same(averaged.module[0]([123456789, 0]), expected)
    for cast in (model.half, model.double, lambda: model.type(torch.float16), model.share_memory):
        cast()
        assert_same(table([123456789, 0]), expected)


def test_a_table_follows_its_module_to_the_meta_device():
    model = model_with([1], [2]).to("meta")
    assert model(torch.zeros(3, dtype=torch.int64, device="meta")).shape == (3, 2)
    assert model.state_dict()["0._extra_state"].is_meta
    model = copy.deepcopy(model)
    model.to_empty(device="cpu")
    with pytest.raises(ValueError, match="not initialized"):
        model[0]([1])
    model.load_state_dict(model_with([5], [6]).state_dict())
    assert model[0]([5, 1]).tolist() == [6, 0]


@pytest.mark.parametrize("field", ["key_offsets", "value_offsets"])
@pytest.mark.parametrize(
    "offsets",
    [[0, 1, 9], [0, 5, 3], [1, 2, 3], [0, -1, 3], [], [0.0, 1.0, 3.0], [[0, 1, 3]], [0, 3]],
)
def test_damaged_offsets_are_refused_and_the_table_stays(field, offsets, device):
    saved = HashTable(TensorInitializer(["a", "bc"], ["d", "ef"]), "")
    state = {"_extra_state": with_arrays(saved, **{field: torch.tensor(offsets)})}
    table = MutableHashTable(str, str, "?", device=device)
    table.insert(["x"], ["y"])
    with pytest.raises((ValueError, TypeError), match=r"offsets|must have shape"):
        table.load_state_dict(state)
    assert table(["x", "a"]).tolist() == ["y", "?"]


def test_safetensors_takes_every_state():
    safetensors = pytest.importorskip("safetensors.torch")
    model = fixtures.model(filled=False)
    model.load_state_dict(safetensors.load(safetensors.save(fixtures.model().state_dict())))
    fixtures.check(model)


FORMATS = pytest.mark.parametrize("folder", ["format-1", "format-2", "format-3"])


@FORMATS
def test_a_stored_state_still_loads(folder, device):
    model = fixtures.model(filled=False).to(device)
    model.load_state_dict(torch.load(DATA / folder / "state.pt", weights_only=True))
    fixtures.check(model)


@FORMATS
def test_a_stored_pickle_still_loads(folder):
    fixtures.check(pickle.loads((DATA / folder / "model.pickle").read_bytes()))


@FORMATS
def test_a_stored_program_still_runs(folder):
    program = torch.export.load(DATA / folder / "program.pt2").module()
    assert [result.tolist() for result in program(*fixtures.INPUTS)] == fixtures.OUTPUTS


@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_stored_embeddings_go_on_where_they_stopped(folder, device):
    stored = torch.load(DATA / folder / "history.pt", weights_only=True)
    model = fixtures.with_history(filled=False).to(device)
    model.load_state_dict(stored["state"])
    fixtures.check_history(model, folder == "format-2")
    fixtures.check_history(pickle.loads(stored["pickle"]), folder == "format-2")


@pytest.mark.parametrize("form", ["state", "pickle"])
@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_a_stored_run_resumes_as_its_release_would_have_gone_on(folder, form):
    stored = torch.load(DATA / folder / "run.pt", weights_only=True)
    if form == "state":
        model, optimizer = stored_run.start()
        model.load_state_dict(stored["model"]), optimizer.load_state_dict(stored["optimizer"])
    else:
        model, optimizer = pickle.loads(stored["pickle"])
    if folder == "format-2":  # It did not save the policy.
        stored_run.evict_automatically(model, optimizer)
    stored_run.train(model, optimizer, stored_run.LATER)
    torch.testing.assert_close(stored_run.outcome(model), stored["outcome"])


def test_a_distributed_checkpoint_of_format_2_loads(tmp_path):
    import torch.distributed.checkpoint as dcp

    shutil.unpack_archive(DATA / "format-2" / "run-dcp.tar.xz", tmp_path)
    (model, _), stored = stored_run.start(), torch.load(DATA / "format-2" / "run.pt")
    with pytest.warns(UserWarning, match="torch.distributed is disabled"):
        dcp.load({"model": model}, checkpoint_id=tmp_path)
    (expected, _) = stored_run.start()
    expected.load_state_dict(stored["model"])
    assert_same(stored_run.outcome(model), stored_run.outcome(expected))


@pytest.mark.parametrize("form", ["state", "pickle"])
def test_a_portable_copy_of_format_2_loads(form):
    stored, (model, _) = torch.load(DATA / "format-2" / "run.pt"), stored_run.start()
    model.load_state_dict(stored["model"])
    if form == "state":
        other = HashEmbedding(60, 3, num_oov_buckets=2)
        other([1])
        served = portable(other)
        served.load_state_dict(stored["portable state"])
    else:
        served = pickle.loads(stored["portable pickle"])
    ids = torch.arange(100) << 33
    assert_same(served(ids), model.users.eval()(ids))


def test_a_model_on_the_meta_device_takes_a_state_by_assignment():
    model = fixtures.model(filled=False).to("meta")
    model.load_state_dict(fixtures.model().state_dict(), assign=True)
    fixtures.check(model)
