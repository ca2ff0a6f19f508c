"""A character n-gram model of a text, built and sampled with torchmx and with plain PyTorch."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

import torchmx

CONTEXT = 6
ALPHABET = 128  # The commonest characters. Seven bits each, so a context's id fits an int64.
MAX_CHARACTERS = 2_000_000
TEXTS, LENGTH = 2048, 160
MAX_WORDS, RESAMPLES = 20_000, 500


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def compare(ours: Callable[[], object], name: str, theirs: Callable[[], object]) -> None:
    fast, plain = milliseconds(ours), milliseconds(theirs)
    print(f"   torchmx {fast:.1f} ms, {name} {plain:.1f} ms: {plain / fast:.1f}x as fast\n")


def encode(text: str) -> tuple[Tensor, list[str]]:
    """Number the commonest characters. The rest all become the last number."""
    points = torch.tensor([ord(character) for character in text])
    distinct, counts = points.unique(return_counts=True)
    common = distinct[counts.argsort(descending=True, stable=True)][: ALPHABET - 1]
    numbering = torchmx.TensorInitializer(common, torch.arange(len(common)))
    alphabet = [*map(chr, common.tolist()), "?"]
    return torchmx.HashTable(numbering, default_value=len(common))(points), alphabet


def count_ngrams(symbols: Tensor, size: int) -> tuple[torchmx.HashTable, Tensor, Tensor]:
    # The text wraps round, so that every context has something after it.
    windows = torch.cat([symbols, symbols[:CONTEXT]]).unfold(0, CONTEXT + 1, 1)
    ids = (windows[:, :-1] * ALPHABET ** torch.arange(CONTEXT - 1, -1, -1)).sum(-1)
    known = ids.unique()
    table = torchmx.HashTable(torchmx.TensorInitializer(known, torch.arange(len(known))), -1)
    print(f"1. HashTable maps {len(ids):,} {CONTEXT}-gram ids to {len(table):,} rows")
    compare(lambda: table(ids), "torch.searchsorted", lambda: torch.searchsorted(known, ids))
    counts = torch.zeros(len(table), size)
    counts.index_put_((table(ids), windows[:, -1]), torch.ones(()), accumulate=True)
    return table, counts, ids


def generate(
    table: torchmx.HashTable, counts: Tensor, ids: Tensor, choose: Callable[[Tensor, int], Tensor]
) -> Tensor:
    chosen = []
    for step in range(LENGTH):
        chosen.append(choose(counts.index_select(0, table(ids)), step))
        ids = (ids * ALPHABET + chosen[-1]) % ALPHABET**CONTEXT
    return torch.stack(chosen, dim=1)


def write_texts(text: str) -> None:
    symbols, alphabet = encode(text)
    table, counts, ids = count_ngrams(symbols, len(alphabet))
    starts = ids[torch.linspace(0, len(ids) - 1, TEXTS).long()]
    keys = torchmx.random.split(torchmx.random.key(0), LENGTH)

    def ours() -> Tensor:
        return generate(
            table, counts, starts, lambda w, i: torchmx.sample_multinomial(w, key=keys[i])
        )

    def plain() -> Tensor:
        return generate(table, counts, starts, lambda w, i: torch.multinomial(w, 1)[:, 0])

    print(f"2. sample_multinomial writes {TEXTS:,} texts of {LENGTH} characters, such as")
    for row in ours()[TEXTS // 4 :: TEXTS // 4].tolist():
        print("   |", "".join(alphabet[symbol] for symbol in row)[:90])
    compare(ours, "torch.multinomial", plain)


def bootstrap(words: list[str]) -> None:
    """In the Poisson bootstrap, each word counts Poisson(1) times in each resample."""
    lengths = torch.tensor([float(len(word)) for word in words[:MAX_WORDS]])
    rates, key = torch.ones(RESAMPLES, len(lengths)), torchmx.random.key(1)

    def interval(weights: Tensor) -> Tensor:
        return (weights @ lengths / weights.sum(1)).nanquantile(torch.tensor([0.025, 0.975]))

    low, high = interval(torchmx.sample_poisson(rates, key=key)).tolist()
    print(f"3. sample_poisson resamples {len(lengths):,} words {RESAMPLES} times")
    print(f"   mean word length {lengths.mean():.3f}, 95% interval {low:.3f} to {high:.3f}")
    compare(
        lambda: interval(torchmx.sample_poisson(rates, key=key)),
        "torch.poisson",
        lambda: interval(torch.poisson(rates)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--encoding", default="utf-8-sig")
    arguments = parser.parse_args()
    if arguments.file is None:
        text = " ".join(topics.values())
    else:
        try:
            with arguments.file.open(encoding=arguments.encoding) as file:
                text = file.read(MAX_CHARACTERS)
        except (OSError, LookupError) as error:
            parser.error(str(error))
        except UnicodeError as error:
            parser.error(f"{arguments.file}: {error}. Name its encoding with --encoding.")
        if len(text) == MAX_CHARACTERS:
            print(f"Using the first {MAX_CHARACTERS:,} characters.")
    words = text.split()
    text = " ".join(words)
    if len(text) <= CONTEXT:
        parser.error(f"{arguments.file} has {len(text)} characters; it needs over {CONTEXT}.")
    print(f"{len(text):,} characters, threads: {torch.get_num_threads()}\n")
    write_texts(text)
    bootstrap(words)


if __name__ == "__main__":
    main()
