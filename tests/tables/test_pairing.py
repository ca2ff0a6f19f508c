"""An embedding's weights stay with its ids, by whatever way they reach a layer."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import torchmx as mx
from tests.support import assert_same, jit_trace
from torchmx.nn import HashEmbedding, HashEmbeddingBag, IntegerLookup
from torchmx.tables._storage.entries import Entries

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = torch.tensor([10, 20, 30])


def embedding(ids):
    layer = HashEmbedding(6, 2)
    layer(torch.as_tensor(ids, dtype=torch.int64))
    return layer


def mutable(ids):
    table = mx.MutableHashTable(torch.int64, torch.int64, -1)
    table.insert(ids, torch.arange(len(ids)))
    return table


def plainly(module, state):
    return functional_call(module, state, IDS)


def under_grad(module, state):
    def call(scale, state):
        result = functional_call(module, state, IDS)
        return (scale * result).sum(), result

    return torch.func.grad(call, has_aux=True)(torch.ones(()), state)[1]


@pytest.mark.parametrize("call", [plainly, under_grad])
@pytest.mark.parametrize("make", [lambda ids: embedding(ids).eval(), IntegerLookup, mutable])
def test_functional_call_takes_a_state_only_if_it_has_the_modules_ids(make, call):
    module, twin, other = make(IDS), make(IDS), make(IDS.flip(0))
    before = copy.deepcopy(module.state_dict())
    for source in (module, twin):
        assert_same(call(module, source.state_dict()), source(IDS))
    with pytest.raises(ValueError, match=r"functional_call.* load_state_dict"):
        call(module, other.state_dict())
    assert_same(module.state_dict(), before)


def test_functional_call_refuses_another_samplers_state():
    sampler, key = mx.AliasSampler([1, 0]), {"key": mx.random.key(0)}
    assert functional_call(sampler, mx.AliasSampler([1, 0]).state_dict(), (), key) == 0
    with pytest.raises(ValueError, match="functional_call"):
        functional_call(sampler, mx.AliasSampler([0, 1]).state_dict(), (), key)


@pytest.mark.parametrize("call", [plainly, under_grad])
def test_functional_call_takes_another_layers_weights_only_if_the_ids_agree(call):
    layer, twin, other = (embedding(ids).eval() for ids in (IDS, IDS, IDS.flip(0)))
    assert_same(call(layer, {"weight": twin.weight}), twin(IDS))
    with pytest.raises(ValueError, match="the weights of another layer"):
        call(layer, {"weight": other.weight})
    with pytest.raises(ValueError, match="other entries"):
        call(layer, {"weight": other.weight.detach(), **dict(other.named_buffers())})
    layer.table.load_state_dict(other.table.state_dict())
    assert_same(call(layer, {"weight": other.weight}), other(IDS))


def test_functional_training_admits_ids_with_a_state_that_was_taken_before():
    layer = embedding([20])
    state = layer.state_dict()
    for given in (state, copy.deepcopy(state)):
        assert_same(plainly(layer, given), layer.weight[[1, 0, 2]])
    assert_same(plainly(layer.eval(), state), layer(IDS))


@pytest.mark.usefixtures("fresh_compiler")
def test_functional_call_still_compiles():
    layer = embedding(IDS).eval()
    compiled = torch.compile(plainly, fullgraph=True, backend="aot_eager")
    assert_same(compiled(layer, {"weight": 2 * layer.weight.detach()}), 2 * layer(IDS))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("make", [lambda ids: embedding(ids).eval(), IntegerLookup])
def test_compiled_code_checks_the_buffers_that_it_is_given(make):
    compiled = torch.compile(plainly, fullgraph=True, backend="aot_eager")
    module, twin, other = make(IDS), make(IDS), make(IDS.flip(0))
    list(module.buffers())
    assert_same(compiled(module, dict(twin.named_buffers())), module(IDS))
    with pytest.raises(RuntimeError, match="other entries"):
        compiled(module, dict(other.named_buffers()))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_can_take_and_write_a_whole_state():
    layer, twin, other = (embedding(ids).eval() for ids in (IDS, IDS, IDS.flip(0)))
    compiled = torch.compile(plainly, backend="aot_eager")
    assert_same(compiled(layer, twin.state_dict()), twin(IDS))
    with pytest.raises(ValueError, match="other entries"):
        compiled(layer, other.state_dict())

    @torch.compile(backend="aot_eager")
    def overwrite(own, new):
        for name in own:
            own[name].copy_(new[name])

    overwrite(layer.state_dict(), other.state_dict())
    assert_same(layer(IDS), other(IDS))


@pytest.mark.parametrize("base", ["cpu", "meta"])
@pytest.mark.parametrize(
    "make",
    [
        lambda ids: embedding(ids).eval(),
        lambda ids: nn.Sequential(IntegerLookup(ids), nn.Embedding(4, 2)),
    ],
)
def test_stacked_models_need_the_same_ids(make, base):
    def stacked(*models):
        template = copy.deepcopy(models[0]).to(base)
        return torch.vmap(lambda *state: plainly(template, state))(
            *torch.func.stack_module_state(models)
        )

    first, twin, other = make(IDS), make(IDS), make(IDS.flip(0))
    with pytest.raises(ValueError, match=r"other entries|not initialized|no vocabulary"):
        stacked(first, other)
    if base == "cpu":
        assert_same(stacked(first, twin), torch.stack([first(IDS), twin(IDS)]))


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


HELD = {
    "as it is": lambda state: state,
    "detached": lambda state: {name: x.detach().cpu() for name, x in state.items()},
    "cloned": lambda state: {name: x.clone() for name, x in state.items()},
    "copied": copy.deepcopy,
}


@pytest.mark.parametrize("then", ["nothing", "resize", "cast", "load", "assign"])
@pytest.mark.parametrize("how", HELD)
def test_a_held_state_is_of_one_moment(how, then):
    def train(layer, ids):
        """Each id's vector becomes the id."""
        layer.zero_grad()
        vectors = layer([str(x) for x in ids])[:, 0]
        (vectors - torch.tensor(ids)).square().sum().backward()
        torch.optim.SGD(layer.parameters(), 0.5).step()

    layer, other, loaded = (HashEmbedding(3, 1, key_dtype=str) for _ in range(3))
    layer.auto_evict()
    train(layer, [1, 2, 3]), train(other, [7, 8, 9])
    state = HELD[how](layer.state_dict())
    train(layer, [400, 500])
    if then in ("load", "assign"):
        layer.load_state_dict(other.state_dict(), assign=then == "assign")
    elif then != "nothing":
        layer.resize(4) if then == "resize" else layer.double()
    train(layer, [60, 70])
    del layer
    loaded.load_state_dict(saved(state))
    ids = loaded.table.export()[0].tolist()
    assert len(ids) == 3 and loaded(ids)[:, 0].tolist() == pytest.approx(list(map(int, ids)))


def test_a_vocabulary_in_a_held_state_follows_as_its_weights_do():
    model, other, loaded = (
        nn.Sequential(IntegerLookup(ids), nn.Embedding(4, 1)) for ids in (IDS, IDS.flip(0), [1])
    )
    state = model.state_dict()
    model.load_state_dict(other.state_dict())
    loaded.load_state_dict(saved(state))
    assert_same(loaded(IDS), other(IDS))


def test_the_state_of_a_table_alone_is_a_snapshot():
    state = (table := mutable(IDS)).state_dict()
    table.clear(), table.load_state_dict(state)
    assert table(IDS).tolist() == [0, 1, 2]


WRITES = {
    "copy_": torch.Tensor.copy_,
    "index": lambda own, new: own.__setitem__(..., new),
    "slice": lambda own, new: own.__setitem__(slice(None), new),
    "foreach": lambda own, new: torch._foreach_copy_([own], [new]),
    "data": lambda own, new: own.data.copy_(new.data),
    "data =": lambda own, new: setattr(own, "data", new),
    "view": lambda own, new: own.detach().view(-1).copy_(new.clone()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("make", [embedding, mutable, IntegerLookup])
def test_writing_to_a_state_loads_the_table(make, write):
    module, other = make(IDS[:1]), make(IDS.flip(0))
    own, new = ([*x.state_dict().values()][-1] for x in (module, other))
    WRITES[write](own, new)
    assert_same([own, [*module.state_dict().values()][-1]], [new, new])


def test_a_state_that_is_edited_in_place_loads_if_it_is_whole_and_is_refused_later_if_not():
    layer, other = embedding(IDS), embedding(IDS.flip(0))
    state = layer.state_dict()
    state["table._extra_state"].add_(
        other.state_dict()["table._extra_state"] - state["table._extra_state"]
    )
    state["table._extra_state"][40] = 0
    with pytest.raises(ValueError, match="damaged"):
        layer.load_state_dict(state)
    assert layer.rows(IDS).tolist() == [2, 1, 0]


def test_layers_that_share_a_weight_share_their_ids():
    a, b, late = embedding([]), HashEmbeddingBag(6, 2, mode="sum"), embedding([7])
    b.weight = a.weight
    for first, second in ((a, b), copy.deepcopy((a, b)), pickle.loads(pickle.dumps((a, b)))):
        first([1]), second([[2]])
        assert first.rows([1, 2]).tolist() == [0, 1] == second.rows([1, 2]).tolist()
        both = nn.ModuleList([first, second])
        both.load_state_dict(saved(both.state_dict()))
    with pytest.raises(ValueError, match="weight is that of a layer with other ids"):
        late.weight = a.weight
    with pytest.raises(ValueError, match="need the same num_embeddings"):
        HashEmbedding(5, 2, num_oov_buckets=2).weight = a.weight
    assert late.rows([7]) == 0 and late.weight is not a.weight


def test_assigning_a_live_layers_state_shares_no_rows():
    first, second = embedding([1]), embedding([])
    second.load_state_dict(first.state_dict(), assign=True)
    before = second([2]).detach()
    first([3]).sum().backward(), torch.optim.SGD(first.parameters(), 1).step()
    assert_same(second([2]).detach(), before)


def test_layers_that_share_a_table_all_start_a_row_anew_and_grow():
    vectors, biases = embedding([7]), HashEmbedding(6, 1)
    biases.table = vectors.table
    vectors.evict([7], std=0), biases.resize(9)
    assert [(len(x.weight), bool(x.weight[0].any())) for x in (vectors, biases)] == [
        (10, False)
    ] * 2


@pytest.mark.parametrize("options", [{"mode": "mean"}, {"mode": "sum", "padding_id": 0}])
def test_a_bags_state_loads_only_where_it_means_the_same(options):
    state = HashEmbeddingBag(6, 2, mode="sum").state_dict()
    with pytest.raises(
        ValueError, match=r"^Loading .*HashEmbeddingBag: the state was saved with (mode|pad)"
    ):
        HashEmbeddingBag(6, 2, **options).load_state_dict(state)
    HashEmbedding(6, 2).load_state_dict(state)


def test_a_copied_or_saved_state_is_not_linked_to_its_module():
    table, file = mutable(IDS), io.BytesIO()
    state = table.state_dict()
    torch.save(state, file)
    file.seek(0)
    for copied in (copy.deepcopy(state), torch.load(file, weights_only=True)):
        copied["_extra_state"].copy_(mutable(IDS + 1).state_dict()["_extra_state"])
    assert table(IDS).tolist() == [0, 1, 2]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("missing", ["0.weight", "0.table._extra_state"])
def test_a_load_of_half_a_layer_changes_nothing(missing, assign):
    model, state = nn.Sequential(embedding(IDS)), nn.Sequential(embedding([7])).state_dict()
    before = copy.deepcopy(model.state_dict())
    del state[missing]
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=r"belong together.*layer.table.load_state_dict"):
            model.load_state_dict(state, strict, assign)
        assert_same(model.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_state_that_was_cast_says_how_to_restore_it(dtype):
    layer = embedding([7])
    state = {name: x.to(dtype) for name, x in embedding(IDS).state_dict().items()}
    with pytest.raises(TypeError, match=rf"table._extra_state: .* is {dtype}.* .to\(torch.uint8\)"):
        layer.load_state_dict(state)
    layer.load_state_dict(state | {"table._extra_state": state["table._extra_state"].byte()})
    assert layer.rows(IDS).tolist() == [0, 1, 2]


def test_a_layer_on_the_meta_device_has_no_ids_to_compare():
    live, recorded = embedding([10]), embedding([30]).eval()
    averaged = AveragedModel(live).eval().module
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        jit_trace(recorded, IDS)
    live(IDS), live.to("meta"), recorded.to("meta")
    assert averaged.rows(IDS).tolist() == [0, 1, 2]
    for layer in (averaged, recorded):
        layer.load_state_dict(embedding(IDS).state_dict(), assign=True)
        assert layer.rows(IDS).tolist() == [0, 1, 2]


def in_a_worker(function):
    loader = DataLoader([IDS], None, num_workers=1, collate_fn=function)
    return next(iter(loader))


def test_a_dataloader_worker_admits_no_id_that_the_main_process_would_lack():
    layer = embedding([10, 30]).requires_grad_(False)
    with pytest.raises(ValueError, match="the new id 20 in a DataLoader worker"):
        in_a_worker(layer)
    assert_same(in_a_worker(layer.eval()), layer(IDS))
    expected = layer.train()(IDS)
    assert_same(in_a_worker(layer), expected)
    assert in_a_worker(lambda ids: len(embedding(ids).table)) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.insert([1], 1),
        lambda x: x.add([1], 1),
        lambda x: x.remove([10]),
        lambda x: x.clear(),
    ],
)
def test_a_dataloader_worker_changes_only_tables_of_its_own(change):
    table = mutable(IDS)
    with pytest.raises(ValueError, match=r"MutableHashTable: \w+ in a DataLoader worker"):
        in_a_worker(lambda ids: change(table))
    assert in_a_worker(table).tolist() == [0, 1, 2]
    assert in_a_worker(lambda ids: change(copy.deepcopy(table))) is None


@pytest.mark.parametrize(
    ("key_dtype", "value_dtype"),
    [(torch.int64, torch.int64), (torch.int32, torch.float16), (torch.uint64, str), (str, str)],
)
def test_the_digest_of_a_large_table_follows_each_small_change(key_dtype, value_dtype, monkeypatch):
    def digest_of(table):
        return next(table.buffers()).tolist()

    def column(dtype, numbers):
        return [str(x) if dtype is str else x for x in numbers]

    table = mx.MutableHashTable(key_dtype, value_dtype, "" if value_dtype is str else 0)
    table.insert(column(key_dtype, range(20_000)), column(value_dtype, [1] * 20_000))
    seen = [digest_of(table)]
    for change in (
        lambda: table.insert(column(key_dtype, [5, 30_000, 5]), column(value_dtype, [2, 3, 4])),
        lambda: table.insert(column(key_dtype, [5]), column(value_dtype, [9])),
        lambda: table.remove(column(key_dtype, [7, 7, 40_000])),
    ):
        with monkeypatch.context() as patch:
            patch.delattr(Entries, "unordered")  # It must not walk the table.
            change()
            assert digest_of(table) not in seen
        seen.append(digest_of(table))
        assert seen[-1] == digest_of(table.freeze())
