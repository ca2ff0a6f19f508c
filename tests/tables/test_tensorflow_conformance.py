"""Every case and hash recorded from TensorFlow 2.22 and Keras 3.16."""

import pytest
import torch

import torchmx as mx
from tests.tables.replay import RECORDED, Replay, as_bytes, described


def ids(*values, shape=(-1,)):
    return described(torch.tensor(values).view(shape))


def texts(*values):
    return described(mx.Strings(values))


OK, ERROR, SKIPPED = None, "error", "there is no table"
ANY_DTYPE = [f"dtypes-hash-{n}" for n in (1, 5, 6, 12, 13, 20)] + [
    f"dtypes-mutable-{n}" for n in (1, 4, 5, 6, 12, 13, 18, 20)
]

# The reason, and for each case our outcome at the steps where it is not TensorFlow's.
# docs/reference/tensorflow.md tells users the same.
DIFFERENCES = {
    "values have any dtype and shape": {
        **{case: {0: OK} for case in ANY_DTYPE},
        "init-shape-7": {0: OK},
        "mutable-matrix-values-0": {0: OK},
        "file-columns-10": {0: OK},
        "oov-dtype-0": {0: OK},
        "oov-dtype-1": {0: OK},
    },
    "keys have any shape": {"init-shape-2": {1: OK, 2: 1}, "init-shape-4": {1: OK, 2: 4}},
    "integers of another width are taken by value": {
        "key-dtype-0": {1: ids(71)},
        "key-dtype-1": {2: ids(71), 3: ids(71)},
        "default-3": {0: OK},
        "oov-int32-0": {2: ids(0)},
        "mutable-dtype-0": {1: OK, 2: OK, 3: OK, 4: ids(-1)},
    },
    "initializing again compares the entries": {
        "reinit-same-size-0": {2: ERROR},
        "reinit-duplicates-0": {2: OK},
        "reinit-file-0": {2: ERROR},
    },
    "a failed initialization leaves nothing": {"retry-after-failure-0": {3: [ids(47), ids(53)]}},
    "a table may be empty": {"empty-0": {1: OK, 3: ids(-1)}, "empty-1": {0: OK}},
    "NaN equals NaN": {"duplicates-nan-0": {1: OK}},
    "a default is a scalar, one value, or one for each key": {
        "default-kernel-0": {2: ids(26, 65)},
        "mutable-dynamic-default-1": {4: ids(65, 65, shape=(1, 2))},
    },
    "a known id may not be a bucket's": {"oov-sparse-ids-0": {0: ERROR, 1: SKIPPED}},
    "the id -1 is an id": {"oov-minus-one-0": {1: ids(-1, 1)}},
    "files are read as people save them": {
        "file-bom-0": {1: [texts("kag", "néb", "zor"), ids(1, 2, 0)]},
        "file-blank-last-0": {0: OK},
        "file-delimiter-3": {1: [texts("zor,kag"), texts("néb")]},
        "file-delimiter-4": {0: OK},
        "file-delimiter-5": {0: OK},
        "file-int-5": {0: OK},
        "file-float-8": {0: OK},
    },
    "a CSV file may have a header": {"file-delimiter-2": {0: ERROR, 1: SKIPPED}},
    "value_index_offset is for line numbers as values": {
        f"file-offset-{n}": {0: ERROR, 1: SKIPPED} for n in (2, 3, 4)
    },
    "tables are not shared by path": {
        "file-implicit-sharing-0": {2: [texts("zor,1"), texts("71")]}
    },
}
OURS = {case: steps for cases in DIFFERENCES.values() for case, steps in cases.items()}


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["id"])
def test_case(case, tmp_path, device):
    replay, ours = Replay(tmp_path, device), OURS.get(case["id"], {})
    try:
        for i, step in enumerate(case["steps"]):
            recorded = replay.expected(step)
            assert i not in ours or ours[i] != recorded, "this is no difference"
            if ours.get(i) != SKIPPED:
                assert replay.outcome(step) == ours.get(i, recorded), f"step {i}"
    finally:
        for table in replay.tables.values():
            mx.reset_container(getattr(table, "container", ""))


def test_every_difference_is_of_a_recorded_case():
    assert OURS.keys() <= {case["id"] for case in RECORDED["cases"]}


def test_every_hash(device):
    for record in RECORDED["hashes"]:
        key = record["key"]
        if isinstance(key, int):
            keys, nothing = torch.tensor([key], device=device), mx.TensorInitializer([], [])
        else:
            keys, nothing = mx.Strings([as_bytes(key)]).to(device), None
        # The second modulus shows nearly all 64 bits.
        for buckets in (record["num_buckets"], 2**63 - 25):
            table = mx.VocabularyTable(nothing, buckets).to(device)
            assert table(keys).item() == int(record["fingerprint64"]) % buckets, key
        assert int(record["fingerprint64"]) % record["num_buckets"] == record["bucket"]
