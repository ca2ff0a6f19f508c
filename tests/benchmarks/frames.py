"""The figures of docs/guides/joins.md and of `fingerprint`: `python -m tests.benchmarks.frames`."""

import os
import statistics
import time

os.environ["POLARS_MAX_THREADS"] = "1"  # It is read on import.

import farmhash
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch

import torchmx

ROWS, KEYS, ROUNDS = 2_000_000, 200_000, 9
RANDOM = np.random.default_rng(0)


def distinct_keys(kind):
    """A frame of the key columns. Strings have about 20 bytes, and pandas holds them in Arrow."""
    ids = RANDOM.integers(-(2**63), 2**63, KEYS)
    if kind == "two int64":
        return pd.DataFrame({"a": ids, "b": ids % 1000})
    return pd.DataFrame(
        {"a": [f"user{x % 2**64:x}" for x in ids.tolist()] if kind == "str" else ids}
    )


def rows_of(keys):
    return keys.iloc[RANDOM.integers(len(keys), size=ROWS)].reset_index(drop=True)


def keys_in(frame, names):
    return frame[names] if len(names) > 1 else frame[names[0]]


def join(kind):
    """A left join for one column. One row in ten has no match."""
    keys = distinct_keys(kind)
    names, left = list(keys), rows_of(keys)
    right = keys[KEYS // 10 :].assign(value=RANDOM.random(KEYS - KEYS // 10))
    shape = (2,) if len(names) > 1 else ()

    def ours():
        entries = torchmx.TensorInitializer(keys_in(right, names), right.value, key_shape=shape)
        return torchmx.HashTable(entries, np.nan)(keys_in(left, names))

    ways = [lambda: left.merge(right, "left", names).value]
    if not shape:
        ways.append(lambda: left.a.map(right.set_index("a").value))
    first, second = pl.from_pandas(left), pl.from_pandas(right)
    return ours, ways, lambda: first.join(second, names, "left", maintain_order="left")["value"]


def membership(kind):
    keys = distinct_keys(kind)
    column, wanted = rows_of(keys).a, keys.a[::2]
    first, second = pl.from_pandas(column), pl.from_pandas(wanted).implode()
    ways = [lambda: column.isin(wanted)]
    return lambda: torchmx.isin(column, wanted), ways, lambda: first.is_in(second)


def group_by(kind):
    """The keys and a sum for each, in order of first appearance."""
    keys = distinct_keys(kind)
    names, frame = list(keys), rows_of(keys).assign(value=RANDOM.random(ROWS))
    values, other = torch.tensor(frame.value.to_numpy()), pl.from_pandas(frame)

    def ours():
        dim = 0 if len(names) > 1 else None
        groups, inverse = torchmx.unique(keys_in(frame, names), return_inverse=True, dim=dim)
        return values.new_zeros(len(groups)).index_add_(0, inverse, values)

    ways = [lambda: frame.groupby(names, sort=False).value.sum()]
    return ours, ways, lambda: other.group_by(names, maintain_order=True).sum()["value"]


def relabel(kind):
    """polars has no call that numbers integers by first appearance."""
    edges = RANDOM.choice(distinct_keys(kind).a.to_numpy(), (2, ROWS))
    ways = [lambda: pd.factorize(edges.ravel())[0].reshape(edges.shape)]
    return lambda: torchmx.unique(torch.from_numpy(edges), return_inverse=True)[1], ways, None


WORK = {
    "Join": (join, ["int64", "str", "two int64"]),
    "`isin`": (membership, ["int64", "str"]),
    "Group-by": (group_by, ["int64", "str", "two int64"]),
    "Relabelling": (relabel, ["int64"]),
}


def seconds(calls):
    """The median of each. They take turns, so that a change in the machine's load falls on all."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            start = time.process_time()
            call()
            own.append(time.process_time() - start)
    return [statistics.median(own) for own in times]


def report_frames():
    print("| Work | Keys | torchmx | pandas | Ratio | polars |\n" + "| --- " * 6 + "|")
    for title, (prepare, kinds) in WORK.items():
        for kind in kinds:
            ours, ways, polars = prepare(kind)
            calls = [ours, *ways] + [polars] * (polars is not None)
            for call in calls[1:]:
                np.testing.assert_allclose(np.asarray(call()), ours().numpy())
            own, *others = (1e3 * x for x in seconds(calls))
            best, last = min(others[: len(ways)]), f"{others[-1]:.0f} ms" if polars else ""
            cells = f"{own:.0f} ms | {best:.0f} ms | {best / own:.1f} | {last}"
            print(f"| {title} | {kind} | {cells} |", flush=True)


def report_fingerprints():
    """The library takes one string at a time, and its results are put in an array."""
    ids, words = distinct_keys("int64").a.to_numpy(), distinct_keys("str").a.tolist()
    long_words = [x * 10 for x in words]
    inputs = {
        "A list of 20-byte strings": (words, lambda: words),
        "The same as `Strings`": (torchmx.Strings(words), lambda: words),
        "200-byte `Strings`": (torchmx.Strings(long_words), lambda: long_words),
        "Random int64": (torch.tensor(ids), lambda: map(str, ids.tolist())),
    }
    print("\n| Keys | torchmx | pyfarmhash |\n" + "| --- " * 3 + "|")
    for title, (keys, texts) in inputs.items():
        calls = [
            lambda keys=keys: torchmx.fingerprint(keys).numpy().view(np.uint64),
            lambda texts=texts: np.fromiter(map(farmhash.fingerprint64, texts()), np.uint64, KEYS),
        ]
        np.testing.assert_array_equal(calls[0](), calls[1]())
        print(f"| {title} | {' | '.join(f'{x / KEYS * 1e9:.0f} ns' for x in seconds(calls))} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    report_frames()
    report_fingerprints()
