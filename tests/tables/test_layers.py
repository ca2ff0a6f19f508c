import io
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support import assert_same
from torchmx import Strings, TensorInitializer, VocabularyTable
from torchmx.nn import HashEmbedding, IntegerLookup, StringLookup


def test_adapt_takes_batches_of_any_kind():
    sentences = [["b", "a"], ["c"], ["a", "[UNK]", ""]]
    for data in (sentences, map(Strings, sentences), [w for words in sentences for w in words]):
        layer = StringLookup(mask_token="")
        layer.adapt(data)
        assert layer.get_vocabulary() == ["", "[UNK]", "a", "c", "b"]
        assert layer.vocabulary_size() == 5
    layer = IntegerLookup()
    layer.adapt(torch.utils.data.DataLoader([5, 7, 7, 9], batch_size=3))
    assert layer.get_vocabulary() == [-1, 7, 9, 5]


def test_a_vocabulary_comes_from_a_file_another_layer_or_a_checkpoint(tmp_path, device):
    (tmp_path / "words").write_text("z\ny\n")
    options = {"mask_token": "", "num_oov_indices": 2}
    layer = StringLookup(tmp_path / "words", **options).to(device)
    inverse = StringLookup(layer.get_vocabulary(), invert=True, **options).to(device)
    assert inverse(layer(["y", "", "new", "z"])).tolist() == ["y", "", "[UNK]", "z"]
    restored = StringLookup(**options).to(device)
    with pytest.raises(ValueError, match="it has no vocabulary"):
        restored(["y"])
    restored.load_state_dict(layer.state_dict())
    assert restored(["y", "z"]).tolist() == [4, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: StringLookup(["a", "b", "a"]), r"vocabulary\[2\], 'a', repeats vocabulary\[0\]"),
        (lambda: IntegerLookup([0, -1, 4, 0], mask_token=0), "0, repeats the mask or OOV token"),
        (lambda: IntegerLookup([4, 5], max_tokens=2), "needs 3 indices"),
        (lambda: IntegerLookup(max_tokens=1), "max_tokens must be at least 2"),
        (lambda: StringLookup(["a"], num_oov_indices=0)([["a", "b"]]), r"inputs\[0, 1\] is 'b'"),
        (lambda: HashEmbedding(2, 2, num_oov_buckets=0), "num_oov_buckets must be at least 1"),
        (lambda: HashEmbedding(2, 2)(torch.ones(1)), "ids must be integers"),
        (lambda: torch.export.export(HashEmbedding(2, 2), (torch.arange(2),)), r"call eval\(\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_layer_with_no_oov_slot_refuses_an_unknown_token():
    layer = torch.compile(
        IntegerLookup([5], num_oov_indices=0), fullgraph=True, backend="aot_eager"
    )
    assert layer(torch.tensor([5])) == 0
    with pytest.raises(RuntimeError, match="every token must be in the vocabulary"):
        layer(torch.tensor([6]))


def expected_rows(numbers, ids, rows, buckets):
    hashed = VocabularyTable(TensorInitializer([], []), buckets)(ids).tolist()
    return [numbers.get(n, rows + bucket) for n, bucket in zip(ids.tolist(), hashed, strict=True)]


def test_ids_get_rows_by_first_appearance_while_training_and_while_rows_last(device):
    layer, numbers = HashEmbedding(150, 2, num_oov_buckets=7).to(device), {}
    for step in range(8):
        ids = torch.randint(-150, 150, (60,)) * 2**55
        layer.train(step != 1)
        assert layer.rows(ids.to(device)).tolist() == expected_rows(numbers, ids, 150, 7)
        found = layer(ids.to(device).view(3, 20))
        for n in ids.tolist() if layer.training else ():
            if len(numbers) < 150:
                numbers.setdefault(n, len(numbers))
        assert_same(found.flatten(0, 1), layer.weight[expected_rows(numbers, ids, 150, 7)])
    assert len(numbers) == 150


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_reach_the_rows_that_were_used(sparse, device):
    layer = HashEmbedding(3, 1, sparse=sparse).to(device)
    layer(
        torch.tensor([2**64 - 1, 4, 2**64 - 1], dtype=torch.uint64, device=device)
    ).sum().backward()
    assert layer.weight.grad.is_sparse == sparse
    assert layer.weight.grad.to_dense().flatten().tolist() == [2, 1, 0, 0]


def test_jagged_ids_give_jagged_rows():
    layer = HashEmbedding(3, 4)
    ids = torch.nested.nested_tensor([torch.tensor([7, 8]), torch.tensor([7])], layout=torch.jagged)
    assert_same(layer(ids).values(), layer.weight[[0, 1, 0]])
    layer(ids).values().sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [2, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("strict", [False, True])
def test_it_trains_compiled_and_then_exports_with_its_table(strict, real_device):
    layer = HashEmbedding(300, 2, num_oov_buckets=3).to(real_device)
    compiled, ids = (
        torch.compile(layer, fullgraph=True),
        torch.arange(400, device=real_device) * -77,
    )
    for part in ids.split(100):
        compiled(part).sum().backward()
    assert layer.rows(ids[:300]).tolist() == list(range(300))
    assert layer.weight.grad[:300].eq(1).all()
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer.eval(), (ids,), strict=strict), file)
    assert_same(torch.export.load(file).module()(ids.flip(0)), layer(ids.flip(0)))


def test_adapt_counts_as_a_counter_does_over_many_batches():
    tokens = (torch.rand(300_000) ** 4 * 50_000).long()
    counts = Counter(tokens.tolist())
    expected = sorted(counts, key=lambda token: (counts[token], token), reverse=True)
    forms = [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.int, torch.clone]
    layer = IntegerLookup()
    layer.adapt(forms[i % 4](batch) for i, batch in enumerate(tokens.split(999)))
    assert layer.get_vocabulary()[1:] == expected
    layer = StringLookup(max_tokens=99)
    layer.adapt([f"{token:09}" for token in batch.tolist()] for batch in tokens.split(999))
    assert layer.get_vocabulary()[1:] == [f"{token:09}" for token in expected[:98]]


def test_adapt_reads_tensors_of_any_layout():
    matrix = torch.tensor([[1, 2, 3], [1, 2, 4], [1, 5, 6]])
    batches = [matrix[:, 1], matrix[1:], matrix[2, 2], matrix[0, :0], torch.tensor(7).expand(9)]
    batches += [torch._neg_view(matrix[0, :1]), torch.tensor([0, 8, 0]).to_sparse()]
    layer = IntegerLookup(oov_token=-9)
    layer.adapt(batches)
    assert layer.get_vocabulary() == [-9, 7, 2, 6, 5, 1, 8, 4, -1]


def test_adapt_does_not_count_a_loaders_labels():
    tokens, layer = torch.tensor([[5, 7], [7, 9]]), IntegerLookup()
    layer.adapt(DataLoader(TensorDataset(tokens), 2))
    assert layer.get_vocabulary() == [-1, 7, 9, 5]
    with pytest.raises(ValueError, match="tokens and labels"):
        layer.adapt(DataLoader(TensorDataset(tokens, tokens * 0), 2))
