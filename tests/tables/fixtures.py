"""What the stored files in tests/data/format-* hold.

For a new format, `python -m tests.tables.fixtures FOLDER` writes them. Never rewrite old ones.
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import torchmx as mx

WORDS = ["naïve", "a rather long token", ""]
INPUTS = (mx.Strings([*WORDS, "other"]), torch.tensor([2**40, 5, -1]))
OUTPUTS = [[0, 1, 2, 3], [1, 2, 0], [[0, 0], [1.5, 2.5], [0, 0]]]
FRESH_VECTOR = 0.00762447202578187  # That of row 2, evicted after step 4.


def model(filled=True):
    """Unless it is filled, it has the right types and other contents."""
    count = 3 if filled else 1
    parts = nn.ModuleDict(
        {
            "vocabulary": mx.VocabularyTable(mx.TensorInitializer(WORDS[:count], range(count)), 1),
            "names": mx.HashTable(
                mx.TensorInitializer([2**64 - 1, 0][:count], WORDS[:2][:count]), "?"
            ),
            "vectors": mx.MutableHashTable(torch.int64, torch.float16, [0, 0]),
            "integers": mx.nn.IntegerLookup([2**40, 5] if filled else None),
            "strings": mx.nn.StringLookup(WORDS[:2] if filled else None, invert=True),
            "embedding": mx.nn.HashEmbedding(2, 1),
        }
    )
    if filled:
        parts.vectors.insert([5], [[1.5, 2.5]])
        parts.embedding(torch.tensor([9, 8]))
    return parts


def check(parts):
    assert parts.vocabulary([*WORDS, "other"]).tolist() == [0, 1, 2, 3]
    assert parts.names([0, 2**64 - 1, 1]).tolist() == [WORDS[1], WORDS[0], "?"]
    assert parts.vectors([5, 6]).tolist() == [[1.5, 2.5], [0, 0]]
    assert parts.integers.get_vocabulary() == [-1, 2**40, 5]
    assert parts.strings.get_vocabulary() == ["[UNK]", *WORDS[:2]]
    ids = torch.tensor([8, 9, 7], device=parts.embedding.weight.device)
    assert parts.embedding.rows(ids).tolist() == [1, 0, 2]


class Program(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.vocabulary, self.integers = parts.vocabulary, parts.integers
        self.vectors = parts.vectors.freeze()

    def forward(self, words, ids):
        return self.vocabulary(words), self.integers(ids), self.vectors(ids)


def with_history(filled=True):
    """What history.pt holds, as a state and as a pickle."""
    parts = nn.ModuleDict(
        {
            "words": mx.nn.HashEmbeddingBag(3, 1, key_dtype=str, min_count=2, padding_id=""),
            "pairs": mx.nn.HashEmbedding(2, 1, key_shape=(2,), min_count=2),
            "voxels": mx.MutableHashTable(torch.int32, torch.int64, 0, key_shape=(3,)),
        }
    )
    if filled:
        optimizer = torch.optim.SGD(parts.parameters(), 0)
        parts.words.auto_evict(optimizer, free=0.3)
        for words in (["old", "old"], [*WORDS, *WORDS], [WORDS[0], "waits"]):
            parts.words([words])
            optimizer.step()
        parts.pairs([[1, 2], [2, 1], [1, 2]])
        parts.voxels.add([[1, -2, 3]] * 2, 5)
    return parts


def check_history(parts, evicted):
    """The release that wrote format 2 had evicted an id before the rows ran out."""
    counts = {"rows_in_use": 3 - evicted, "admitted": 3, "evicted": evicted, "oov": 1}
    assert parts.words.stats() == counts
    optimizer = torch.optim.SGD(parts.parameters(), 0)
    parts.words.auto_evict(optimizer, free=0.3)
    parts.words([["waits"]]), parts.pairs([[2, 1]]), optimizer.step()
    assert parts.words.rows([*WORDS, "waits"]).tolist() == [1, 3, -1, 0]
    assert parts.words.weight[2].item() == FRESH_VECTOR
    assert parts.pairs.rows([[1, 2], [2, 1]]).tolist() == [0, 1]
    assert parts.voxels([[1, -2, 3], [3, -2, 1]]).tolist() == [10, 0]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.save(model().state_dict(), folder / "state.pt")
    (folder / "model.pickle").write_bytes(pickle.dumps(model()))
    history = {"state": with_history().state_dict(), "pickle": pickle.dumps(with_history())}
    torch.save(history, folder / "history.pt")
    sampler = mx.AliasSampler([1, 0, 3, 4])
    torch.save(sampler.state_dict(), folder / "alias-state.pt")
    (folder / "alias.pickle").write_bytes(pickle.dumps(sampler))
    program = torch.export.export(Program(model()), INPUTS)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that exports.
    torch.export.save(program, folder / "program.pt2")
