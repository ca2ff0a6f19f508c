"""What `portable` makes of a model's structure, and what it refuses."""

import copy
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchmx as mx
from tests.portable.support import IDS, KNOWN, Model, table_of, trained, vocabulary_of
from tests.support import assert_same
from torchmx.distributed import ShardedHashTable
from torchmx.nn import HashEmbedding, HashEmbeddingBag, IntegerLookup, PoissonNoise, StringLookup


def exported(model, strict=False):
    program = torch.export.export(mx.portable(model), (IDS,), strict=strict)
    assert not [x for x in program.graph.nodes if str(x.target).startswith("torchmx")]
    return program.module()


class Scaled(HashEmbedding):
    def __init__(self):
        super().__init__(999, 2, num_oov_buckets=3)
        self.scale, self.known = nn.Parameter(torch.tensor(3.0)), table_of(KNOWN, KNOWN)

    def forward(self, ids):
        return super().forward(ids) * self.scale + self.known.contains(ids)[..., None]


class Counts(mx.MutableHashTable):
    def forward(self, ids):
        return mx.MutableHashTable.lookup(self, ids) + super().forward(-ids) + len(self)


def counts():
    table = Counts(torch.int64, torch.int64, 0)
    table.add(KNOWN, 2)
    return table


def normalized():
    nn.init.normal_((layer := HashEmbedding(999, 2)).weight)
    return nn.utils.parametrizations.weight_norm(trained(layer))


@pytest.mark.parametrize("make", [lambda: trained(Scaled()), counts, normalized])
def test_a_subclass_keeps_its_methods(make):
    model = make()
    assert_same(exported(model)(IDS), model(IDS))


def test_a_table_is_converted_once_however_the_model_refers_to_it():
    def forward(model, ids):
        return model.a(ids), model.b[0](ids), model.find(ids), model.box.tables["x"][0](ids)

    table, hidden = table_of(KNOWN, KNOWN), table_of(KNOWN, ~KNOWN)
    box = types.SimpleNamespace(tables={"x": [hidden]})
    model = Model(forward, a=table, b=nn.Sequential(table), find=table.contains, box=box)
    converted = mx.portable(model)
    assert converted.a is converted.b[0] is converted.find.__self__ is not table
    assert_same(exported(model)(IDS), model(IDS))


def test_the_original_and_the_copy_are_independent():
    layer = HashEmbedding(999, 2)
    model = nn.Sequential(layer, nn.Dropout(), PoissonNoise())
    layer(KNOWN)
    layer.auto_evict(torch.optim.SGD(layer.parameters(), 0.1))
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    converted = mx.portable(model)
    assert_same((model.state_dict(), torch.get_rng_state()), (before, generator))
    assert all(x.training for x in model.modules()) and not model._forward_hooks
    expected = model.eval()(IDS)
    layer.train()(IDS)
    layer.weight.data.zero_()
    assert_same(converted(IDS), expected)
    assert_same(converted.train()[0](IDS), expected)


def test_an_average_has_the_ids_that_were_admitted_since_its_update():
    layer = HashEmbedding(999, 2)
    average = AveragedModel(layer).eval()
    layer(KNOWN)
    assert_same(mx.portable(average)(IDS), average(IDS))


@pytest.mark.parametrize("key_shape", [(), (2,)])
def test_an_exported_embedding_takes_the_constants_of_a_later_copy(key_shape):
    layer = HashEmbedding(2000, 2, key_shape=key_shape, num_oov_buckets=3)
    # Multiples of the number of groups would all fall into one, but for the seed.
    ids = (torch.arange(1650) * 1009).view(-1, *[1] * len(key_shape)).expand(-1, *key_shape)
    layer(ids[:2])
    program = torch.export.export(mx.portable(layer), (ids,)).module()
    layer(ids)
    program.load_state_dict(mx.portable(layer).state_dict())
    assert_same(program(ids), layer.eval()(ids))


def test_a_vocabularys_count_is_among_its_constants():
    before, after = (mx.portable(vocabulary_of(torch.arange(n) * 7, 1)) for n in (1600, 1601))
    program = torch.export.export(before, (IDS,)).module()
    program.load_state_dict(after.state_dict())
    assert program(IDS).max() == 1601


def test_a_copy_is_saved_copied_and_cast_as_any_module_is():
    def forward(model, ids):
        return model.layer(ids), model.ids(ids), model.floats(ids)

    floats = table_of(KNOWN, torch.rand(len(KNOWN)))
    parts = {"layer": trained(Scaled()), "ids": vocabulary_of(KNOWN, 9), "floats": floats}
    converted, expected = mx.portable(nn.ModuleDict(parts)), forward(nn.ModuleDict(parts), IDS)
    pickled = pickle.loads(pickle.dumps(converted))
    for other in (pickled, copy.deepcopy(converted), mx.portable(converted)):
        other.load_state_dict(converted.state_dict())
        assert_same(forward(other, IDS), expected)
    assert_same(forward(converted.type(torch.float16), IDS)[1:], expected[1:])
    assert all(x.is_meta for x in forward(converted.to("meta"), IDS.to("meta")))


def test_a_copy_reads_lists_and_checks_its_input_as_the_original_does():
    bags, lookup = trained(HashEmbeddingBag(999, 2, padding_id=0)), IntegerLookup([7, 5])
    ragged = [[1, None, 0], [], KNOWN.tolist()]
    assert_same(mx.portable(bags)(ragged), bags(ragged))
    assert mx.portable(lookup).get_vocabulary() == [-1, 7, 5]
    with pytest.raises(TypeError, match="float32"):
        mx.portable(lookup)(torch.tensor([7.0]))


@pytest.mark.parametrize(
    ("module", "change"),
    [
        (counts, lambda x: x.insert([1], [2])),
        (Scaled, lambda x: x.evict([1])),
        (Scaled, lambda x: x.table.remove([1])),
        (lambda: IntegerLookup([1]), lambda x: x.adapt([2])),
    ],
)
def test_a_copy_cannot_be_changed(module, change):
    with pytest.raises(TypeError, match="on the original"):
        change(mx.portable(module()))


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_one_error_names_everything_that_cannot_be_converted(one_rank):
    model = Model(
        None,
        good=table_of([1], [2]),
        text=nn.Sequential(StringLookup(["a"]), HashEmbedding(2, 2, key_dtype=str)),
        names=table_of([1], ["a"], ""),
        sampler=mx.AliasSampler([1, 2]),
        sharded=ShardedHashTable(torch.int64, torch.int64, 0),
        fresh=IntegerLookup(),
        meta=table_of([1], [2]).to("meta"),
        program=torch.export.export(table_of([1], [2]), (IDS,)).module(),
        listed=[table_of(["a"], [1])],
    )
    with pytest.raises(ValueError) as caught:
        mx.portable(model)
    lines = {x.split()[1]: x for x in str(caught.value).splitlines()[1:]}
    reasons = {
        **dict.fromkeys(["text.0", "text.1", "listed[0]"], "hash_strings=True"),
        "names": "cannot give strings",
        "sampler": "draws",
        "sharded": "MutableHashTable",
        "fresh": "no entries yet",
        "meta": "meta device",
        "program": "recorded",
    }
    assert lines.keys() == reasons.keys()
    assert all(reasons[path] in line for path, line in lines.items())
    with pytest.raises(ValueError, match=r"the module itself \(StringLookup\)"):
        mx.portable(model.text[0])
    with pytest.raises(TypeError, match=r"nn\.Module"):
        mx.portable(mx.isin)


class WithTrainer(nn.Identity):
    def __getstate__(self):
        return {**super().__getstate__(), "trainer": None}


def test_what_a_copy_leaves_out_is_no_obstacle():
    model = WithTrainer()
    model.trainer = types.SimpleNamespace(words=StringLookup(["a"]))
    assert mx.portable(model).trainer is None


OUTSIDE = table_of([1], [2])


@pytest.mark.parametrize(
    ("call", "op"),
    [
        (lambda ids: mx.isin(ids, ids), "isin"),
        (lambda ids: mx.sample_poisson(ids.float().abs().clamp(max=9)), "_poisson"),
        (lambda ids: OUTSIDE(ids), "hash_table_lookup"),
    ],
)
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_exporting_a_forward_that_calls_torchmx_is_an_error(call, op, strict):
    model = Model(lambda model, ids: call(ids))
    with pytest.raises(Exception, match=f"portable: forward calls torchmx::{op}"):
        exported(model, strict)
    assert "torchmx" in str(torch.export.export(model, (IDS,)).graph)


def test_a_call_that_is_made_only_in_training_is_no_obstacle():
    model = Model(lambda model, ids: mx.sample_poisson(ids) if model.training else ~ids)
    assert_same(exported(model)(IDS), ~IDS)


def test_an_embedding_with_no_ids_is_named_in_a_warning():
    model = torch.nn.ModuleDict({name: mx.nn.HashEmbedding(4, 2) for name in ("users", "films")})
    model["users"](torch.tensor([7]))
    with pytest.warns(UserWarning, match="portable: films has no ids") as caught:
        mx.portable(model)
    assert len(caught) == 1
