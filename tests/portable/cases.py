"""Models that use every setting of the tables and layers, each with inputs of several sizes."""

import torch
from torch import nn

import torchmx as mx
from tests.portable.support import (
    HUGE,
    IDS,
    KNOWN,
    MAX,
    MIN,
    WORDS,
    Model,
    table_of,
    trained,
    tuples_of,
    vocabulary_of,
)
from torchmx.nn import (
    HashEmbedding,
    HashEmbeddingBag,
    HashEmbeddingCollection,
    IntegerLookup,
    StringLookup,
)


def each_of(modules, call=lambda module, *inputs: module(*inputs)):
    def forward(model, *inputs):
        return [call(module, *inputs) for module in model.parts]

    return Model(forward, parts=nn.ModuleList(modules)).eval()


def batches(ids):
    """The first is the example for export."""
    return [(ids[:5].clone(),), (ids,), (ids[-1:],), (ids[:0],)]


def values():
    dtypes = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
    tables = []
    for dtype in (getattr(torch, name) for name in dtypes.split()):
        for shape in [(), (2, 3)] if dtype is torch.uint16 else [()]:
            numbers = torch.randint(MIN, MAX, (len(KNOWN), *shape))
            numbers = numbers.double() / 2**55 if dtype.is_floating_point else numbers
            tables.append(
                table_of(KNOWN, (numbers > 0 if dtype is torch.bool else numbers).to(dtype), 1)
            )

    def call(table, ids):
        return table(ids, table(~ids, 0))

    return each_of(tables, call), batches(IDS.view(-1, 1))


def tables():
    mutable = mx.MutableHashTable(torch.int64, torch.float32, [0.5, -1])
    mutable.insert(IDS, torch.randn(len(IDS), 2))
    mutable.remove(KNOWN)
    narrow = KNOWN[KNOWN.int() == KNOWN].int()
    parts = {
        "wide": table_of(KNOWN, ~KNOWN, MAX - 1),
        "narrow": table_of(narrow, narrow, -1),
        "unsigned": table_of(KNOWN.to(torch.uint64), KNOWN, -2),
        "mutable": mutable,
        "empty": mx.MutableHashTable(torch.int64, torch.int64, 7),
        "single": table_of([0], [5]),
    }

    def forward(model, ids):
        signed = [model.wide, model.narrow, model.mutable, model.empty, model.single]
        return [
            *(table(x) for table in signed for x in (ids, ids.int())),
            *(table.contains(ids) for table in signed),
            model.wide.lookup(ids, MIN + 1) ^ model.wide.size(),
            model.mutable(ids, torch.stack([ids.int().double(), -ids.int().double()], -1)),
            *(model.unsigned[x] for x in (ids.to(torch.uint64), ids.int())),
            model.unsigned.contains(ids.int()),
        ]

    return Model(forward, **parts), batches(IDS)


def vocabularies():
    def forward(model, ids):
        unsigned = model.unsigned(ids.to(torch.uint64))
        return [model.signed(ids), unsigned, model.one(ids), model.signed(ids, -5)]

    signed, unsigned = vocabulary_of(KNOWN, HUGE), vocabulary_of(KNOWN.to(torch.uint64), 1000)
    return Model(forward, signed=signed, unsigned=unsigned, one=vocabulary_of(KNOWN, 1)), batches(
        IDS
    )


def tuples():
    def forward(model, ids):
        return [model.pairs(ids[:, :2]), model.empty.contains(ids), model.layer(ids)]

    keys = tuples_of(IDS, 3)
    layer = HashEmbedding(999, 2, num_oov_buckets=11, key_shape=(3,), padding_id=keys[1].tolist())
    parts = {
        "pairs": vocabulary_of(keys[::3, :2], HUGE, key_shape=(2,)),
        "empty": mx.MutableHashTable(torch.int64, torch.bool, False, key_shape=(3,)),
        "layer": trained(layer, keys[::3]),
    }
    return Model(forward, **parts), batches(torch.cat([keys, torch.zeros(1, 3, dtype=torch.int64)]))


def lookups():
    tokens = KNOWN[1:][KNOWN[1:] != -1]
    layers = [
        IntegerLookup(tokens),
        IntegerLookup(tokens, num_oov_indices=7, mask_token=MIN),
        IntegerLookup(tokens, mask_token=MIN, invert=True, oov_token=MAX - 7),
        IntegerLookup(IDS, num_oov_indices=0),
        IntegerLookup([]),
    ]
    return each_of(layers), batches(IDS)


def embeddings():
    layers = [
        trained(HashEmbedding(999, 3, num_oov_buckets=1009, padding_id=MAX - 1, sparse=True)),
        trained(HashEmbedding(999, 3, dtype=torch.float16, padding_id=0)),
        HashEmbedding(5, 3),
    ]
    return each_of(layers), batches(tuples_of(IDS, 2))


def bag_layers(modes, **options):
    layers = [
        HashEmbeddingBag(999, 3, mode=x, padding_id=y, **options)
        for x in modes
        for y in (None, MIN)
    ]
    for layer in layers:
        # Small integers have the same sums in any order, and with or without fused products.
        layer.weight.data = torch.randint(-99, 99, layer.weight.shape).float()
    return [trained(layer) for layer in layers]


def dense_bags():
    ids = torch.cat([tuples_of(IDS, 4), torch.full((1, 4), MIN)])
    return each_of(bag_layers(["sum", "mean", "max"])), batches(ids.view(-1, 1, 4))


def bags_with_offsets():
    def call(layer, ids, offsets, weights):
        return layer(ids, offsets, weights if layer.mode == "sum" else None)

    weights, end = torch.randint(-9, 9, IDS.shape).float(), len(IDS)
    offsets = [(9, [0, 2, 4]), (end, [0, 0, 1, 1, 5, 700, end]), (1, [0]), (0, [0, 0])]
    inputs = [(IDS[:n].clone(), torch.tensor(x), weights[:n].clone()) for n, x in offsets]
    return each_of(bag_layers(["sum", "mean", "max"]), call), inputs


def bags_with_a_last_offset():
    end = len(IDS)
    offsets = [(9, [0, 2, 4, 9]), (end, [0, 0, 1, 700, end - 5]), (1, [0, 1]), (0, [0, 0, 0])]
    offsets.append((2, [0]))
    inputs = [(IDS[:n].clone(), torch.tensor(x)) for n, x in offsets]
    return each_of(bag_layers(["mean"], include_last_offset=True)), inputs


def strings():
    def forward(model, words):
        return [*(part(words) for part in model.parts), model.parts[0].contains(words)]

    known = WORDS[2::3]
    mutable = mx.MutableHashTable(str, torch.float32, [0.5, -1])
    mutable.insert(WORDS, torch.randn(len(WORDS), 2))
    mutable.remove(known)
    layers = [
        HashEmbedding(999, 3, key_dtype=str, num_oov_buckets=1009, padding_id="<pad>"),
        HashEmbedding(999, 3, key_dtype=str, padding_id=""),
    ]
    for layer in layers:
        nn.init.normal_(layer.weight)  # The OOV rows start alike.
        layer(known)
    parts = [
        mutable,
        table_of(known, torch.arange(len(known)), -1),
        vocabulary_of(known, HUGE),
        mx.VocabularyTable(None, 7),
        StringLookup(known),
        StringLookup(known, num_oov_indices=7, mask_token=""),
        StringLookup(WORDS, num_oov_indices=0),
        *layers,
    ]
    inputs = [(x,) for x in (WORDS[:5], WORDS, WORDS[-1:], WORDS[:0])]
    return Model(forward, parts=nn.ModuleList(parts)).eval(), inputs


def bags_of_strings():
    layer = HashEmbeddingBag(999, 3, key_dtype=str, num_oov_buckets=5, padding_id="<pad>")
    layer.weight.data = torch.randint(-99, 99, layer.weight.shape).float()
    layer(WORDS[::2], [0])
    offsets = [(9, [0, 2, 4]), (len(WORDS), [0, 1, 2, 2, 300])]
    return Model(lambda model, *inputs: model.bag(*inputs), bag=layer.eval()), [
        (WORDS[:n], torch.tensor(x)) for n, x in offsets
    ]


def collections():
    def forward(model, users, words, items):
        batch = {"user": users, "word": words, "items": items}
        single = model.single({"user": users, "word": words})
        return [single, *(layer(batch) for layer in model.parts)]

    names, padding = ["user", "word", "items"], {"word": "<pad>", "items": MIN}
    layers = [
        HashEmbeddingCollection(names, 999, 3, num_oov_buckets=7, padding_id=padding, mode="sum"),
        HashEmbeddingCollection(names, 999, 3, padding_id=MIN, mode="max"),
        HashEmbeddingCollection(names[:2], 999, 3),
    ]
    columns = IDS[:402], WORDS, tuples_of(IDS, 2)[:402]
    for layer in layers:
        layer.weight.data = torch.randint(-99, 99, layer.weight.shape).float()
        layer({name: x[::3] for name, x in zip(names, columns, strict=True)})
    model = Model(forward, single=layers.pop(), parts=nn.ModuleList(layers)).eval()
    return model, [(IDS[:n].clone(), WORDS[:n], columns[2][:n].clone()) for n in (5, 402, 1, 0)]


CASES = [
    values,
    tables,
    vocabularies,
    tuples,
    lookups,
    embeddings,
    dense_bags,
    bags_with_offsets,
    bags_with_a_last_offset,
    strings,
    bags_of_strings,
    collections,
]
