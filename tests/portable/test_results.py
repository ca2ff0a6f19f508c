"""A portable copy gives the original's results, wherever it runs."""

import pytest
import torch

import torchmx as mx
from tests.portable.cases import CASES
from tests.portable.support import (
    HUGE,
    IDS,
    KNOWN,
    MAX,
    MIN,
    Model,
    dynamic_batches,
    in_eager_mode,
    in_onnxruntime,
    served,
    session_of,
    table_of,
    trained,
    tuples_of,
    vocabulary_of,
)
from tests.support import assert_same, jit_trace, run_python
from tests.tables.replay import RECORDED
from torchmx._portable import entries
from torchmx.nn import HashEmbeddingBag, IntegerLookup

RUNNERS = [in_eager_mode, pytest.param(in_onnxruntime, marks=pytest.mark.slow)]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_original_at_every_batch_size(case, runner):
    model, inputs = case()
    run = runner(model, served(inputs[0]))
    for batch in inputs:
        assert_same(run(*served(batch)), model(*batch))


WITHOUT_TORCHMX = """
import sys, torch
sys.modules["torchmx"] = None  # Importing it now fails.
runs = [torch._inductor.aoti_load_package("model.pt2"), torch.export.load("program.pt2").module()]
for inputs, expected in torch.load("cases.pt"):
    for run in runs:
        torch.testing.assert_close(run(*inputs), expected, rtol=0, atol=0)
"""


def package(model, inputs, folder):
    copy = mx.portable(model, hash_strings=True)
    program = torch.export.export(copy, inputs, dynamic_shapes=dynamic_batches(copy, inputs))
    torch.export.save(program, folder / "program.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_its_package_and_its_program_run_without_torchmx(case, tmp_path):
    model, inputs = case()
    package(model, served(inputs[0]), tmp_path)
    with torch.no_grad():
        torch.save([(served(batch), model(*batch)) for batch in inputs], tmp_path / "cases.pt")
    run_python("-c", WITHOUT_TORCHMX, cwd=tmp_path)


@pytest.mark.parametrize("runner", RUNNERS)
def test_buckets_are_those_recorded_from_tensorflow(runner):
    records = [x for x in RECORDED["hashes"] if isinstance(x["key"], int)]
    keys = torch.tensor([x["key"] for x in records])
    run = runner(vocabulary_of(KNOWN[:0], MAX), (keys,))
    assert run(keys).tolist() == [int(x["fingerprint64"]) % MAX for x in records]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.int32, torch.uint8])
def test_buckets_equal_the_kernels_for_texts_of_every_length(dtype):
    drawn = torch.randint(MIN, MAX, (10**5,)) >> torch.randint(64, (10**5,))
    ids = torch.cat([IDS, torch.arange(-1100, 11000), drawn]).to(dtype)
    table = vocabulary_of(
        torch.tensor([77], dtype=torch.uint64 if ids.dtype is torch.uint64 else None), HUGE
    )
    assert_same(mx.portable(table)(ids), table(ids))


# Fingerprint64 changes its formula after 2, 4 and 8 integers, and then takes 8 at a time.
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 9, 16, 17, 25])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.int32])
def test_buckets_equal_the_kernels_for_tuples_of_every_width(width, dtype):
    keys = tuples_of(IDS, width).to(dtype)
    table = vocabulary_of(mx.unique(keys[::3], dim=0), HUGE, key_shape=(width,))
    copy = mx.portable(table)
    assert_same(
        (copy(keys), copy(keys[3]), copy.export()), (table(keys), table(keys[3]), table.export())
    )


PATTERNS = {
    "random": lambda n: torch.randint(MIN, MAX, (n,)),
    "consecutive": lambda n: torch.arange(n) - n // 2,
    "high bits": lambda n: torch.arange(n) << 46,
    "grid": lambda n: (torch.arange(n) // 100 << 32) + torch.arange(n) % 100,
    # 50,021 is the first number of groups that is tried for 100,040 keys.
    "one group": lambda n: torch.arange(n) * 50_021,
    "groups of eight": lambda n: torch.arange(n) // 8 + torch.arange(n) % 8 * 50_021,
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_it_agrees_with_a_dict_at_any_size(pattern):
    for size in [*range(40), 1000, 100_040]:
        keys = PATTERNS[pattern](size)
        oracle = {key: i for i, key in enumerate(keys.tolist())}
        copy = mx.portable(table_of(keys, torch.arange(size), -1))
        queries = torch.cat([keys, keys + 1, ~keys, torch.arange(-9, 9), IDS])
        assert copy(queries).tolist() == [oracle.get(key, -1) for key in queries.tolist()]
        assert [x.tolist() for x in copy.export()] == [sorted(oracle), keys.argsort().tolist()]


def test_tuples_that_fold_to_one_integer_are_told_apart():
    folded = entries._folded(torch.tensor([[1, 0], [2, 0]]), seed=0)
    keys = torch.tensor([[1, folded[0]], [2, folded[1]]])
    assert entries._folded(keys, seed=0).tolist() == [0, 0]
    assert mx.portable(table_of(keys, [5, 6], key_shape=(2,)))(keys).tolist() == [5, 6]
    assert mx.portable(table_of(keys[:1], [5], key_shape=(2,)))(keys).tolist() == [5, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(), (2,), (0,)])
def test_values_of_dtypes_that_numpy_or_onnx_lacks(dtype, shape):
    table = table_of(KNOWN, torch.randn(len(KNOWN), *shape).to(dtype), 3)
    copy = mx.portable(table)
    assert_same((copy(IDS), copy(IDS, 2)), (table(IDS), table(IDS, 2)))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bags_of_any_floats_are_equal_but_for_the_rounding_of_weights(runner, dtype):
    def forward(model, ids, weights):
        return model.sum(ids), model.mean(ids), model.max(ids), model.sum(ids, None, weights)

    modes = ("sum", "mean", "max")
    layers = {x: trained(HashEmbeddingBag(999, 16, mode=x, dtype=dtype)) for x in modes}
    model, inputs = Model(forward, **layers), (tuples_of(IDS, 9), torch.rand(len(IDS), 9))
    actual, expected = runner(model, inputs)(*inputs), model(*inputs)
    assert_same(actual[:3], expected[:3])
    # Nine terms of at most about 4, each of which torch may add without rounding its product.
    slack = 0 if runner is in_eager_mode else 36 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual[3], expected[3], rtol=0, atol=slack)


@pytest.mark.parametrize(
    ("runner", "error"),
    [
        (in_eager_mode, r"inputs\[1\] is 4"),
        pytest.param(in_onnxruntime, "out of data bounds", marks=pytest.mark.slow),
    ],
)
def test_an_unknown_token_is_an_error_if_there_is_no_oov_index(runner, error):
    run = runner(IntegerLookup([3, 5], num_oov_indices=0), (torch.tensor([5, 3, 3]),))
    with pytest.raises(Exception, match=error):
        run(torch.tensor([3, 4]))


UNKNOWN_TOKEN = """
import pytest, torch
torch.set_num_threads(2)
run, tokens = torch._inductor.aoti_load_package("model.pt2"), torch.full([10**5], 5)
assert run(tokens).eq(1).all()
tokens[-1] = 4
with pytest.raises(RuntimeError):
    run(tokens)
"""


@pytest.mark.slow
def test_an_unknown_token_does_not_end_the_process_of_a_package(tmp_path):
    package(IntegerLookup([3, 5], num_oov_indices=0), (torch.full([10**5], 3),), tmp_path)
    run_python("-c", UNKNOWN_TOKEN, cwd=tmp_path)


@pytest.mark.slow
def test_a_program_that_was_decomposed_first_gives_the_same_onnx_results():
    pytest.importorskip("onnxscript")
    table = vocabulary_of(KNOWN, HUGE)
    program = torch.export.export(mx.portable(table), (IDS,)).run_decompositions()
    assert_same(session_of(torch.onnx.export(program, verbose=False))(IDS), table(IDS))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[1:])
def test_it_traces_and_exports_strictly(case, fresh_compiler):
    model, inputs = case()
    copy, example = mx.portable(model, hash_strings=True), served(inputs[0])
    shapes = dynamic_batches(copy, example)
    program = torch.export.export(copy, example, dynamic_shapes=shapes, strict=True)
    trace = jit_trace(copy, example, strict=False)
    assert not [x for x in trace.inlined_graph.nodes() if x.kind().startswith("torchmx")]
    for run in (program.module(), trace):
        assert_same(run(*served(inputs[1])), model(*inputs[1]))
