"""Compiled, exported or traced, a table's or layer's members give eager's answer or an error."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import torchmx as mx
from tests.support import assert_same, jit_trace, run_python
from tests.tables.marks import slow_except
from torchmx.nn import HashEmbedding, IntegerLookup, StringLookup

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.filterwarnings("ignore")]

WORDS = ["w0", "w2", "w4"]


def mutable(key_dtype=torch.int64):
    table = mx.MutableHashTable(key_dtype, torch.int64, -1)
    table.insert(WORDS if key_dtype is str else [0, 2, 4], [0, 1, 2])
    return table


def embedding(ids=(4, 2, 2), **options):
    layer = HashEmbedding(40, 1, **options).requires_grad_(False)
    layer.weight.copy_(torch.arange(len(layer.weight))[:, None])
    layer(list(ids))
    return layer


# How each is made, and whether its keys are strings.
MODULES = {
    "static": (lambda: mx.HashTable(mx.TensorInitializer([0, 2, 4], [5, 6, 7]), -1), False),
    "names": (lambda: mx.HashTable(mx.TensorInitializer([0, 2, 4], WORDS), "?"), False),
    "words": (lambda: mx.HashTable(mx.TensorInitializer(WORDS, torch.eye(3)), 0), True),
    "translation": (lambda: mx.HashTable(mx.TensorInitializer(WORDS, WORDS[::-1]), "?"), True),
    "vocabulary": (lambda: mx.VocabularyTable(mx.TensorInitializer(WORDS, range(3)), 4), True),
    "mutable": (mutable, False),
    "mutable words": (lambda: mutable(str), True),
    "integer lookup": (lambda: IntegerLookup([4, 2], num_oov_indices=2), False),
    "string lookup": (lambda: StringLookup(WORDS, num_oov_indices=2, mask_token=""), True),
    "strict lookup": (lambda: StringLookup([f"w{i}" for i in range(99)], num_oov_indices=0), True),
    "inverse lookup": (lambda: StringLookup(WORDS, invert=True), False),
    "embedding": (embedding, False),
    "embedding in eval mode": (lambda: embedding().eval(), False),
    "word embedding": (lambda: embedding(WORDS, key_dtype=str, min_count=2, padding_id="w1"), True),
    "word embedding in eval mode": (
        lambda: embedding(WORDS, key_dtype=str, num_oov_buckets=5, padding_id="w1").eval(),
        True,
    ),
}


def numbers_for(keys):
    return torch.arange(keys.shape[0])


# Those that a graph must hold. A change is made between two looks, which must not be merged.
IN_A_GRAPH = {
    "forward": lambda x, keys: x(keys),
    "lookup": lambda x, keys: x.lookup(keys),
    "contains": lambda x, keys: x.contains(keys),
    "rows": lambda x, keys: x.rows(keys),
    "size": lambda x, keys: x.size(),
    "__len__": lambda x, keys: torch.full((), len(x)),
    "vocabulary_size": lambda x, keys: torch.full((), x.vocabulary_size()),
    "insert": lambda x, keys: (x.insert(keys, numbers_for(keys) + len(x)), x(keys), x.size())[1:],
    "add": lambda x, keys: (x(keys), x.add(keys, numbers_for(keys)), x.add(keys, 1), x(keys))[::3],
    "remove": lambda x, keys: (x(keys), x.remove(keys), x(keys), torch.full((), len(x)))[2:],
    "reserve": lambda x, keys: (x.reserve(50), x(keys))[1],
    "clear": lambda x, keys: (x.size(), x.clear(), x.size())[::2],
}
# These may break the graph.
OTHERS = {
    "export": lambda x, keys: x.export(),
    "freeze": lambda x, keys: (x.insert(keys, numbers_for(keys)), x.freeze()(keys))[1],
    "initialize": lambda x, keys: (x.initialize(), x(keys))[1],
    "check_data_types": lambda x, keys: (x.check_data_types(x.key_dtype, x.value_dtype), x(keys))[
        1
    ],
    "default_value": lambda x, keys: (x.default_value, x(keys)),
    "get_vocabulary": lambda x, keys: x.get_vocabulary(),
    "adapt": lambda x, keys: (
        known := x.get_vocabulary(),
        x.set_vocabulary([]),  # A loaded vocabulary is not renumbered.
        x.adapt([keys, known]),
        x.get_vocabulary(),
    )[3],
    "set_vocabulary": lambda x, keys: (x.set_vocabulary(x.get_vocabulary()), x(keys))[1],
    "evict": lambda x, keys: (x.rows(keys), x.evict(keys), x.rows(keys), x.weight)[2:],
    "resize": lambda x, keys: (x.resize(x.num_embeddings + 1), x(keys))[1],
    "delta": lambda x, keys: (x(keys), x.delta()["keys"]),
    "apply_delta": lambda x, keys: (
        twin := copy.deepcopy(x),
        twin(keys),
        x.apply_delta(twin.delta()),
        x.rows(keys),
    )[3],
    "stats": lambda x, keys: (x(keys), x.stats()),
    "state_dict": lambda x, keys: (x(keys), dict(x.state_dict())),
    "load_state_dict": lambda x, keys: (x.load_state_dict(x.state_dict()), x(keys))[1],
    "extra_repr": lambda x, keys: (x(keys), x.extra_repr()),
}
# Plain attributes, other spellings, and what torch's own members call.
UNTRACED = {"initializer", "handle", "process_group", "from_pretrained", "checkDataTypes"}
UNTRACED |= {"key_shape", "min_count", "padding_id", "auto_evict"}
UNTRACED |= {"keysDataType", "valuesDataType", "defaultValue", "sharedName", "useNodeNameSharing"}


def test_every_public_member_is_tried():
    for make, _ in MODULES.values():
        members = {name for name, _ in inspect.getmembers(type(make())) if name[0] != "_"}
        assert members - set(dir(nn.Embedding)) <= {*IN_A_GRAPH, *OTHERS, *UNTRACED}


class Calls(nn.Module):
    def __init__(self, name, members):
        super().__init__()
        self.module = MODULES[name][0]()
        self.calls = [
            call for member, call in members.items() if hasattr(type(self.module), member)
        ]
        if name == "inverse lookup":  # It takes indices, but would adapt to strings.
            self.calls = [call for call in self.calls if call is not OTHERS["adapt"]]

    def forward(self, keys):
        return tuple(call(self.module, keys) for call in self.calls)


def batch(name, size):
    return mx.Strings([f"w{i}" for i in range(size)]) if MODULES[name][1] else torch.arange(size)


def assert_agree(found, expected):
    found, expected = (
        tree_map_only(
            (torch.Tensor, mx.Strings),
            lambda x: x.tolist(),
            results,
            is_leaf=lambda x: isinstance(x, mx.Strings),
        )
        for results in (found, expected)
    )
    assert found == expected


@pytest.mark.parametrize("name", slow_except(MODULES, "embedding"))
@pytest.mark.parametrize("fullgraph", slow_except([True, False], True))
def test_compiled(name, fullgraph):
    members = IN_A_GRAPH if fullgraph else IN_A_GRAPH | OTHERS
    eager = Calls(name, members)
    compiled = torch.compile(Calls(name, members), fullgraph=fullgraph, backend="aot_eager")
    for size in (5, 1, 0, 7) if fullgraph else (5, 0):
        assert_agree(compiled(batch(name, size)), eager(batch(name, size)))


def test_len_counts_the_graphs_own_inserts_and_recompiles_nothing():
    table = mx.MutableHashTable(torch.int64, torch.int64, -1)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def number(*batches):
        for ids in batches:
            table.insert(ids, torch.arange(len(ids)) + len(table))

    with torch._dynamo.config.patch(error_on_recompile=True):
        for ids in torch.arange(12).view(3, 2, 2):
            number(*(part.clone() for part in ids))
    assert table(torch.arange(12)).tolist() == list(range(12))


@pytest.mark.parametrize("name", slow_except(MODULES, "words", "mutable", "embedding in eval mode"))
@pytest.mark.parametrize("strict", slow_except([False, True], False))
def test_exported(name, strict):
    model, example = Calls(name, IN_A_GRAPH), batch(name, 5)
    dynamic = {0: torch.export.Dim.DYNAMIC}
    shapes = ([dynamic, dynamic] if MODULES[name][1] else dynamic,)
    if name.startswith("mutable") or name.endswith("embedding"):
        with pytest.raises(Exception, match=r"freeze\(\)|eval\(\)"):
            torch.export.export(model, (example,), strict=strict)
        return
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict), file
    )
    program = torch.export.load(file).module()
    for size in (0, 1, 2, 7):
        assert_agree(program(batch(name, size)), model(batch(name, size)))


@pytest.mark.parametrize(
    "name", ["static", "mutable", "integer lookup", "embedding", "embedding in eval mode"]
)
def test_traced(name):
    members = {member: IN_A_GRAPH[member] for member in ("forward", "contains", "rows", "size")}
    members["insert"] = lambda x, keys: (x.insert(keys, keys + x.size()), x(keys))[1]
    eager, model = Calls(name, members), Calls(name, members)
    traced = jit_trace(model, batch(name, 5), check_trace=False)
    eager(batch(name, 5))
    for size in (0, 1, 7, 9):
        assert_agree(traced(batch(name, size)), eager(batch(name, size)))


def test_a_trace_of_len_raises_once_that_is_out_of_date():
    table, ids = mutable(), torch.arange(2)
    traced = jit_trace(lambda ids: ids + len(table), ids)
    assert traced(ids).tolist() == [3, 4]
    table.clear()
    with pytest.raises(torch.jit.Error, match=r"took len\(\) to be 3. Trace size\(\)"):
        traced(ids)


@pytest.mark.slow
def test_a_traced_embedding_runs_in_another_process(tmp_path):
    jit_trace(embedding().eval(), torch.arange(3)).save(tmp_path / "layer.pt")
    use = "print(*torch.jit.load('layer.pt')(torch.arange(5))[:, 0].int().tolist())"
    assert run_python("-c", f"import torch, torchmx; {use}", cwd=tmp_path) == "40 40 1 40 0\n"


@pytest.mark.parametrize(
    "record",
    [
        jit_trace,
        lambda *arguments: torch.export.export(*arguments, strict=False).module(),
        lambda *arguments: torch.export.export(*arguments, strict=True).module(),
    ],
)
def test_a_recorded_embedding_keeps_the_ids_that_it_had(record):
    layer, ids = embedding().eval(), torch.arange(5)
    layer.table.reserve(40)
    program, expected = record(layer, (ids,)), layer(ids)
    layer.train()(ids)
    assert_same(program(ids), expected)
    assert layer.rows(ids).tolist() == [2, 3, 1, 4, 0]


@pytest.mark.slow
@pytest.mark.parametrize("row", ["w2", ["w2", "other", "w0"]])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_string_model_takes_a_batch_of_one(row, strict):
    model = nn.Sequential(
        StringLookup(WORDS, num_oov_indices=2), nn.Embedding(5, 3), nn.BatchNorm1d(3)
    ).eval()
    shapes = ([{0: torch.export.Dim.AUTO}] * 2,)
    program = torch.export.export(
        model, (mx.Strings([row] * 5),), dynamic_shapes=shapes, strict=strict
    )
    for form in (program, program.run_decompositions()):
        for words in (mx.Strings([row]), mx.Strings([row] * 8)):
            torch.testing.assert_close(form.module()(words), model(words))


class IdsAndWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.ids, self.head = embedding(), nn.Linear(4, 2)
        self.words = nn.Sequential(StringLookup(WORDS, num_oov_indices=2), nn.Embedding(5, 3))

    def forward(self, ids, words):
        ids, words = self.ids(ids), self.words(words)
        return self.head(torch.cat([ids, words + ids], -1)) * ids


@pytest.mark.parametrize("named", slow_except([False, True], False))
@pytest.mark.parametrize("strict", slow_except([False, True], False))
def test_an_exported_model_of_ids_and_strings_takes_any_batch(strict, named):
    def inputs(size):
        return batch("static", size), batch("words", size)

    model, auto, size = IdsAndWords().eval(), torch.export.Dim.AUTO, torch.export.Dim("size")
    shapes = ({0: size if named else auto}, [{0: auto}, {0: size + 1 if named else auto}])
    file = io.BytesIO()
    program = torch.export.export(model, inputs(5), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    for form in (torch.export.load(file), program.run_decompositions()):
        for n in (0, 1, 2, 7):
            torch.testing.assert_close(form.module()(*inputs(n)), model(*inputs(n)))
        with pytest.raises(
            (AssertionError, RuntimeError), match=r"(Guard|assertion) failed|Expected in"
        ):
            form.module()(inputs(3)[0], inputs(4)[1])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("training", [False, True])
def test_a_traced_embedding_refuses_float_ids(training, dtype):
    layer = embedding().train(training)
    traced = jit_trace(layer, torch.tensor([2], dtype=dtype))
    assert traced(torch.tensor([2, 4], dtype=torch.uint8)).tolist() == [[1], [0]]
    with pytest.raises(torch.jit.Error, match="ids must be integers"):
        traced(torch.tensor([2.5]))
    assert len(layer.table) == 2


RECORDERS = {
    "trace": jit_trace,
    "export": lambda *arguments: torch.export.export(*arguments, strict=False).module(),
    "strict export": lambda *arguments: torch.export.export(*arguments, strict=True).module(),
}


def numbered_model(ids):
    return nn.Sequential(IntegerLookup(ids), nn.Embedding(4, 1))


@pytest.mark.parametrize("record", slow_except(RECORDERS, "trace", "export"))
@pytest.mark.parametrize("change", ["load", "evict", "load a vocabulary", "set a vocabulary"])
def test_a_program_raises_once_the_weights_that_it_shares_are_for_other_ids(change, record):
    make = numbered_model if "vocabulary" in change else embedding
    ids, model = torch.arange(5), make([4, 2]).eval()
    program = RECORDERS[record](model, (ids,))
    model.load_state_dict(make([4, 2]).state_dict())
    assert_same(program(ids), model(ids))
    if change == "set a vocabulary":
        model[0].set_vocabulary([2, 4])
    elif change == "evict":
        model.evict([4])
    else:
        model.load_state_dict(make([2, 4]).state_dict())
    with pytest.raises((RuntimeError, torch.jit.Error), match="program must be made again"):
        program(ids)
    assert_same(RECORDERS[record](model, (ids,))(ids), model(ids))


@pytest.mark.parametrize("make", [numbered_model, embedding])
def test_an_exported_module_takes_no_weights_of_other_ids(make):
    ids = torch.arange(5)

    def module(known):
        torch.export.save(torch.export.export(make(known).eval(), (ids,)), file := io.BytesIO())
        return torch.export.load(file).module()

    program, twin = module([4, 2]), module([4, 2])
    program.load_state_dict(twin.state_dict(), strict=False)
    assert_same(program(ids), twin(ids))
    with pytest.raises(RuntimeError, match=r"size mismatch for .*_extra_state"):
        program.load_state_dict(make([2, 4]).state_dict(), strict=False)
    program.load_state_dict(module([2, 4]).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="program must be made again"):
        program(ids)
