"""A layer's numbers keep their meaning through checkpoints, copies and averaging."""

import copy
import itertools
import pickle
import random
import warnings

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchmx as mx
from tests.support import assert_same
from tests.tables.test_state import with_arrays
from torchmx._state.packed_state import pack, unpack
from torchmx.nn import HashEmbedding, IntegerLookup, StringLookup

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def as_format_1(state):
    """What a plain table of the same entries saves."""
    arrays = unpack("test", state["table._extra_state"])
    del arrays["settings"]
    return {**state, "table._extra_state": pack(arrays, "cpu")}


def lookups(kind, vocabulary, masks):
    for oov, mask, invert in itertools.product([0, 1, 2], masks, [False, True]):
        settings = {"num_oov_indices": oov, "mask_token": mask, "invert": invert}
        yield settings, kind(vocabulary, **settings)


@pytest.mark.parametrize(
    ("kind", "vocabulary", "masks"),
    [
        pytest.param(StringLookup, ["oak", "elm"], [None, "", "<pad>"], marks=pytest.mark.slow),
        (IntegerLookup, [70, 50], [None, 0, 9]),
    ],
)
def test_a_vocabulary_loads_only_under_its_own_settings(kind, vocabulary, masks):
    layers = list(lookups(kind, vocabulary, masks))
    for (theirs, saved), (ours, _) in itertools.product(layers, layers):
        layer = kind(vocabulary[:1], **ours)
        state, before = saved.state_dict(), layer.get_vocabulary()
        if theirs == ours:
            for each in (state, as_format_1(state)):
                layer.load_state_dict(each)
                assert layer.get_vocabulary() == saved.get_vocabulary()
            continue
        for name in (name for name in ours if ours[name] != theirs[name]):
            with pytest.raises(ValueError, match=f"saved with .*{name}={theirs[name]!r}"):
                layer.load_state_dict(state)
        assert layer.get_vocabulary() == before
        try:
            layer.load_state_dict(as_format_1(state))
        except (ValueError, TypeError) as error:
            assert "do not suit" in str(error) or "the state maps" in str(error)
            assert layer.get_vocabulary() == before
        else:  # With no OOV slot, a mask token is just the first token.
            assert ours["num_oov_indices"] == theirs["num_oov_indices"] == 0
            assert layer.get_vocabulary() == saved.get_vocabulary()


def test_a_vocabulary_must_fit_max_tokens_and_buckets_must_match():
    with pytest.raises(ValueError, match="max_tokens is 2"):
        StringLookup(max_tokens=2).load_state_dict(StringLookup(["a", "b"]).state_dict())
    first, second = (mx.VocabularyTable(mx.TensorInitializer(["a"], [0]), n) for n in (1, 2))
    with pytest.raises(ValueError, match=r"saved with num_oov_buckets=1, but .* num_oov_buckets=2"):
        second.load_state_dict(first.state_dict())


def embedding(rows, buckets, ids):
    layer = HashEmbedding(rows, 2, num_oov_buckets=buckets)
    layer(torch.tensor(ids, dtype=torch.int64))
    return layer


def test_a_refused_state_changes_neither_the_ids_nor_the_weights():
    few, many = embedding(10, 1, [1, 2]).state_dict(), embedding(10, 1, range(9)).state_dict()
    fits = embedding(6, 5, [1, 2])
    layer = embedding(6, 5, [77])
    before = copy.deepcopy(layer.state_dict())

    def with_rows(*rows):
        return fits.state_dict() | {
            "table._extra_state": with_arrays(fits.table, values=torch.tensor(rows), settings=None)
        }

    for state, error, message in [
        (few, ValueError, "saved with num_embeddings=10, num_oov_buckets=1"),
        (as_format_1(many), ValueError, "row 8, but with num_embeddings=6"),
        (with_rows(0, -1), ValueError, "id 2 would have row -1"),
        (with_rows(3, 3), ValueError, "ids 1 and 2 would share row 3"),
        (fits.state_dict() | {"weight": torch.ones(11, 3)}, RuntimeError, "size mismatch"),
    ]:
        with pytest.raises(error, match=message):
            layer.load_state_dict(state)
        assert_same(layer.state_dict(), before)


def test_ids_can_be_carried_to_a_larger_layer_by_hand():
    small = embedding(2, 1, [5, 6])
    for load in (
        lambda layer: layer.table.load_state_dict(small.table.state_dict()),
        lambda layer: layer.load_state_dict(small.state_dict() | {"weight": layer.weight}),
    ):
        large = HashEmbedding(4, 2)
        load(large)
        assert large.rows(torch.tensor([6, 5])).tolist() == [1, 0]


def test_no_two_ids_share_a_row_whatever_is_done_to_the_table():
    warnings.filterwarnings("ignore", ".*rows are taken")
    choice, layer, expected = random.Random(0), HashEmbedding(12, 1), {}
    for _ in range(300):
        ids = [choice.randrange(30) for _ in range(choice.choice([1, 4]))]
        action = choice.choice(["call", "call", "remove", "insert", "reload", "pickle"])
        if action == "call":
            layer(torch.tensor(ids))
            for n in ids:
                free = set(range(12)) - set(expected.values())
                if free:
                    expected.setdefault(n, min(free))
        elif action == "remove":
            layer.table.remove(ids)
            expected = {n: row for n, row in expected.items() if n not in ids}
        elif action == "insert":
            wanted = expected | {ids[0]: choice.randrange(13)}
            if len(set(wanted.values()) - {12}) == len(wanted):
                expected = wanted
                layer.table.insert(ids[:1], [wanted[ids[0]]])
            else:
                with pytest.raises(ValueError, match=r"would share row|would have row 12"):
                    layer.table.insert(ids[:1], [wanted[ids[0]]])
        elif action == "reload":
            layer.load_state_dict(layer.state_dict())
        else:
            layer = pickle.loads(pickle.dumps(layer))
        assert dict(zip(*(x.tolist() for x in layer.table.export()), strict=True)) == expected


@pytest.mark.parametrize("options", [{}, {"min_count": 2}, {"padding_id": 8}])
def test_from_pretrained_says_what_to_do_and_that_works(options):
    vectors, ids = torch.randn(4, 2), torch.tensor([70, -1, 5, 8])
    with pytest.raises(TypeError, match=r"layer.table.insert\(ids, torch.arange\(len\(ids"):
        HashEmbedding.from_pretrained(vectors)
    layer = HashEmbedding(*vectors.shape, **options)
    unknown = layer.weight[-1].clone()
    layer.table.insert(ids, torch.arange(len(ids)))
    layer.weight.data[: len(ids)] = vectors
    assert_same(layer(ids[:3]), vectors[:3])
    assert_same(layer.weight[-1], unknown)


def model():
    return nn.ModuleDict(
        {
            "embedding": HashEmbedding(9, 2),
            "words": StringLookup(),
            "table": mx.MutableHashTable(torch.int64, torch.int64, -1),
            "sampler": mx.AliasSampler([1]),
        }
    )


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_has_the_tables_of_its_last_update(use_buffers, clone):
    live = model()
    averaged = clone(AveragedModel(live, use_buffers=use_buffers))
    for step in range(1, 4):
        live.embedding(torch.tensor([step * 10]))
        live.words.adapt(["a", "b", "c"][:step])
        live.table.insert([1], [step])
        live.sampler.load_state_dict(mx.AliasSampler([1, step]).state_dict())
        averaged.module.embedding(torch.tensor([999]))  # As update_bn would, in training mode.
        averaged.update_parameters(live)
        own, theirs = (dict(x.state_dict()) for x in (averaged.module, live))
        for state in (own, theirs):
            arrays = unpack("test", state.pop("embedding.table._extra_state"))
            state |= {name: x for name, x in arrays.items() if name != "layer.average_counts"}
        assert_same(own, theirs)
    revision = averaged.module.table._revision
    averaged.update_parameters(live)
    live.table.insert([1], [9])
    assert averaged.module.table([1]) == 3 and averaged.module.table._revision is revision


@pytest.mark.slow
def test_lightnings_weight_averaging_saves_and_resumes_with_the_ids(tmp_path):
    warnings.simplefilter("ignore")
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding = HashEmbedding(20, 1)

        def training_step(self, ids):
            return (self.embedding(ids)[:, 0] - ids / 100).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.4)

    def fit(ids, epochs, **resume):
        trainer = lightning.Trainer(
            callbacks=lightning.callbacks.EMAWeightAveraging(decay=0.5),
            max_epochs=epochs,
            accelerator="cpu",
            **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False),
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(ids, 5), **resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    ids = torch.arange(10) * 100
    fit(ids[:5], 10)
    fit(ids.flip(0), 30, ckpt_path=tmp_path / "last.ckpt")
    loaded = Model.load_from_checkpoint(tmp_path / "last.ckpt").eval()
    torch.testing.assert_close(loaded.embedding(ids)[:, 0], ids / 100, atol=0.01, rtol=0)
