"""Replays the steps recorded from TensorFlow in tests/data/tensorflow.json."""

import json

import numpy as np
import torch

import torchmx as mx
from tests.support import DATA

RECORDED = json.loads((DATA / "tensorflow.json").read_text())
FILE_OPTIONS = ["key_index", "value_index", "delimiter", "vocab_size", "value_index_offset"]


def as_bytes(text):
    return bytes.fromhex(text["hex"]) if isinstance(text, dict) else text.encode()


def dtype_of(name):
    return str if name == "string" else getattr(torch, name)


def dense(record):
    if record["dtype"] == "string":
        items = [as_bytes(text) for text in record["data"]]
        return mx.Strings(np.array(items, dtype=object).reshape(record["shape"]))
    numbers = [float(x) if isinstance(x, str) else x for x in record["data"]]
    return torch.tensor(numbers, dtype=dtype_of(record["dtype"])).view(record["shape"])


def value_of(record, device):
    values = dense(record).to(device)
    if "indices" in record:
        indices = torch.tensor(record["indices"], device=device).T
        return torch.sparse_coo_tensor(
            indices, values, record["dense_shape"], check_invariants=True
        )
    if "row_splits" in record:
        splits = torch.tensor(record["row_splits"], device=device)
        return torch.nested.nested_tensor_from_jagged(values, splits)
    return values


def default_of(record):
    return dense(record).tolist() if record["dtype"] == "string" else dense(record)


def described(value):
    """Something that compares equal for equal results, NaN included."""
    if isinstance(value, mx.Strings):
        return "str", tuple(value.shape), value.tolist()
    if value.is_nested:
        return described(value.values()), value.offsets().tolist()
    if value.is_sparse:
        return described(value._values()), value._indices().tolist(), tuple(value.shape)
    return value.dtype, tuple(value.shape), repr(value.tolist())


class Replay:
    def __init__(self, folder, device):
        self.folder, self.device, self.tables = folder, device, {}

    def outcome(self, step):
        """What the step gives, in the form of `expected`."""
        try:
            return getattr(self, step["do"])(step, self.tables.get(step.get("table", "t")))
        except (ValueError, TypeError, FileNotFoundError):
            return "error"

    def expected(self, step):
        expect = step.get("expect", {})
        if "error" in expect:
            return "error"
        if "value" in expect:
            return described(value_of(expect["value"], "cpu"))
        if "keys" in expect:
            return [described(dense(expect[part])) for part in ("keys", "values")]
        return expect.get("size", expect.get("vocabulary"))

    def initializer(self, step, table=None):
        if "keys" in step:
            return mx.TensorInitializer(
                *(value_of(step[x], self.device) for x in ("keys", "values"))
            )
        if "file" not in step:
            return None
        path = self.folder / ("missing" if step["file"] is None else "file")
        options = {name: step[name] for name in FILE_OPTIONS if name in step}
        for name in ("key_index", "value_index"):
            if options.get(name) in (-2, -1):
                options[name] = (mx.WHOLE_LINE, mx.LINE_NUMBER)[options[name]]
        if step["file"] is not None:
            path.write_bytes(as_bytes(step["file"]))
        if isinstance(step["file"], dict):
            options["encoding"] = None
        if table is None:
            dtypes = dtype_of(step["key_dtype"]), dtype_of(step["value_dtype"])
        else:
            dtypes = table.key_dtype, table.value_dtype
        return mx.TextFileInitializer(path, *dtypes, **options)

    def create(self, step, _):
        kind = step["kind"]
        if kind == "hash":
            nothing = {
                part: {"dtype": step[f"{part[:-1]}_dtype"], "shape": [0], "data": []}
                for part in ("keys", "values")
            }
            names = ["container", "shared_name", "use_node_name_sharing", "name"]
            options = {name: step[name] for name in names if name in step}
            default = default_of(step["default"])
            table = mx.HashTable(self.initializer(nothing), default, **options, initialize=False)
        elif kind == "static":
            table = mx.HashTable(self.initializer(step), default_of(step["default"]))
        elif kind == "vocabulary":
            table = mx.VocabularyTable(self.initializer(step), step["num_oov_buckets"])
        elif kind == "mutable":
            dtypes = dtype_of(step["key_dtype"]), dtype_of(step["value_dtype"])
            table = mx.MutableHashTable(*dtypes, default_of(step["default"]))
        else:
            table = getattr(mx.nn, kind)(**step["kwargs"])
        self.tables[step.get("table", "t")] = table.to(self.device)

    def init(self, step, table):
        table.initializer = self.initializer(step, table)
        table.initialize()

    init_file = init

    def lookup(self, step, table):
        defaults = [default_of(step["default"])] if "default" in step else []
        return described(table(value_of(step["keys"], self.device), *defaults))

    def size(self, step, table):
        assert len(table) == table.size()
        return len(table)

    def export(self, step, table):
        return [described(part) for part in table.export()]

    def insert(self, step, table):
        table.insert(value_of(step["keys"], self.device), value_of(step["values"], self.device))

    def remove(self, step, table):
        table.remove(value_of(step["keys"], self.device))

    def reset_container(self, step, _):
        mx.reset_container(step["container"])

    def adapt(self, step, table):
        table.adapt(value_of(step["keys"], self.device))

    def vocabulary(self, step, table):
        return table.get_vocabulary()
