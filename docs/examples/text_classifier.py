"""Tells Python's reference prose from its library's source code, by their words.

The vocabulary is part of the model, so a checkpoint and an exported program need no other file.
"""

import argparse
import inspect
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import torchmx

WORDS, MAX_TOKENS = 12, 4000
CLASSES = ["prose", "code"]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lookup = torchmx.nn.StringLookup(max_tokens=MAX_TOKENS, mask_token="")
        self.scores = nn.EmbeddingBag(MAX_TOKENS, len(CLASSES), padding_idx=0)
        nn.init.zeros_(self.scores.weight)

    def forward(self, words: torchmx.Strings) -> Tensor:
        logits: Tensor = self.scores(self.lookup(words))
        return logits


def passages(text: str) -> list[list[str]]:
    words = re.findall(r"[a-z]+", text.lower())
    rows = [words[start : start + WORDS] for start in range(0, len(words), WORDS)]
    return [row + [""] * (WORDS - len(row)) for row in rows]


def load_data() -> list[tuple[torchmx.Strings, Tensor]]:
    """A training set and a test set, from the first and the last part of each text."""
    code = passages(" ".join(map(inspect.getsource, (argparse, inspect, tempfile))))
    prose = passages(" ".join(dict.fromkeys(topics.values())))[: len(code)]
    cut = len(prose) * 4 // 5
    return [
        (torchmx.Strings(a + b), torch.tensor([0] * len(a) + [1] * len(b)))
        for a, b in [(prose[:cut], code[:cut]), (prose[cut:], code[cut:])]
    ]


def main() -> None:
    (words, labels), (test_words, test_labels) = load_data()
    model = Classifier()
    model.lookup.adapt(words)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(words), labels).backward()
        optimizer.step()
    print(f"{model.lookup.vocabulary_size():,} tokens, {len(labels):,} training passages")

    with tempfile.TemporaryDirectory() as folder:
        checkpoint, program = Path(folder, "model.pt"), Path(folder, "model.pt2")
        torch.save(model.state_dict(), checkpoint)
        any_size = [{0: torch.export.Dim.AUTO}] * 2  # For the bytes and for their offsets.
        torch.export.save(torch.export.export(model, (words,), dynamic_shapes=(any_size,)), program)

        restored = Classifier()  # It has no vocabulary yet.
        restored.load_state_dict(torch.load(checkpoint))
        exported = torch.export.load(program).module()

    for name, classify in [("trained", model), ("checkpoint", restored), ("exported", exported)]:
        accuracy = (classify(test_words).argmax(-1) == test_labels).float().mean()
        print(f"{name:>10}: {accuracy:.1%} of {len(test_labels):,} test passages")


if __name__ == "__main__":
    main()
