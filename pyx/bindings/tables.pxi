# The bodies of the ops of tables, strings and sets, which torchmx/_ops/tables/ registers.
import secrets
import zlib

from torchmx._core.dtypes import BY_NAME, as_signed
from torchmx._native.constants import CROWDED, IMPOSTOR, SIZE

from tables.jobs cimport (BUILD, MOST_NUMBERED, PAYLOAD, PRESENCE, ROW, BucketJob, ChangeJob,
                          CopyJob, DistinctJob, IdentifyJob, LookupJob, RowsJob, SumJob, Totals,
                          Usage)

include "table_arguments.pxi"


cdef enum:
    FEW_TESTS = 3  # Comparing with so few test elements, one by one, is quicker than hashing.

# Slots hold only the bits of values. Once a build has succeeded, the header's `crowded` word is
# free, and records their dtype as one of these even numbers. In older slots it is 0.
cdef dict dtype_marks = {x: 2 * zlib.crc32(str(x).encode()) for x in BY_NAME.values()}


def new_seed():
    """From the system, so that no set of keys is slow every time."""
    return secrets.randbits(64) - 2**63


def change_table(int change, slots, keys, values, int64_t seed):
    cdef TableCall call = TableCall.named("hash table")
    cdef ChangeJob job
    job.change, job.seed = change, <uint64_t>seed
    call.table(&job.table, slots)
    call.integers(&job.keys, "keys", keys)
    call.values(&job.values, "values", values, -1)
    launch("change_table", &job, call.held, NEVER)


cdef object build(str name, keys, values, int64_t seed):
    """Two slots in five are used: 40 bytes an entry, and 98 keys in 100 in their home bucket."""
    cdef TableCall call = TableCall.named(name)
    cdef ChangeJob job
    job.change, job.seed = BUILD, <uint64_t>seed
    call.integers(&job.keys, "keys", keys)
    shape = call.shape()
    call.values(&job.values, "values", values, -1)
    if values is not None and (call.shape() != shape or job.values.width > 8):
        raise ValueError(
            f"{name}: values must be shaped like keys, {shape}, with elements of at most 8 bytes, "
            f"but are {described(values)}. Pass other values to hash_table_lookup as its rows."
        )
    slots = call.allocate((job.keys.count * 5 // 8 + 2, sizeof(Bucket) // 8), torch_int64)
    call.table(&job.table, slots)
    launch("change_table", &job, call.held, NEVER)
    return slots


def hash_table_build(keys, values=None, seed=None):
    seed = new_seed() if seed is None else seed
    slots = build("hash_table_build", keys, values, seed)
    crowded = slots[0, CROWDED]
    if devices.backend_of(slots).can_wait(slots) and crowded:
        raise ValueError(f"hash_table_build: the keys collide under seed {seed}. Use another.")
    crowded.fill_(dtype_marks[torch_int64 if values is None else values.dtype])
    return slots


cdef object probe(str name, slots, keys, default, rows):
    """The value of each key, or with no `default` whether there is one."""
    cdef TableCall call = TableCall.named(name)
    cdef LookupJob job
    cdef tuple value_shape = ()
    job.answer = PRESENCE if default is None else PAYLOAD if rows is None else ROW
    call.table(&job.table, slots)
    call.integers(&job.keys, "keys", keys)
    shape, dtype = call.shape(), torch_bool
    call.values(&job.fallback, "default", default, 0)
    if default is not None:
        value_shape, dtype = call.shape(), default.dtype
    call.values(&job.rows, "rows", rows, 1)
    if job.answer == PAYLOAD and (value_shape or job.fallback.width > 8):
        raise ValueError(
            f"{name}: without rows, default must be a scalar of up to 8 bytes, not "
            f"{described(default)}."
        )
    if job.answer == ROW and not (
        call.view.dims and call.shape()[1:] == value_shape and rows.dtype is dtype
    ):
        raise ValueError(
            f"{name}: default must be like one of the rows, which are {described(rows)}, but is "
            f"{described(default)}."
        )
    if job.answer != PRESENCE and call.device_type == DLPACK_CPU:
        check_payloads(job.table.header.crowded, dtype if rows is None else torch_int64, rows)
    out = call.allocate(shape + value_shape, dtype)
    job.out.data, job.out.count = call.view.data, job.keys.count
    job.out.width = 1 if default is None else job.fallback.width
    if call.count():
        damaged = launch("look_up", &job, call.held, IF_FREE, (slots, rows))
        if damaged is not None:
            raise ValueError(
                "hash table: slots is damaged, or not from hash_table_build: the probe for the "
                f"key at position {damaged} found no valid entry or end."
            )
    return out


cdef int check_payloads(uint64_t mark, dtype, rows) except -1:
    if mark and mark != <uint64_t>dtype_marks[dtype]:
        for own in [x for x in dtype_marks if dtype_marks[x] == mark]:
            given = f"default is {dtype}" if rows is None else "they must be int64 to number rows"
            raise TypeError(f"hash_table_lookup: the table's values are {own}, but {given}.")
    return 0


def hash_table_lookup(slots, keys, default not None, rows=None):
    return probe("hash_table_lookup", slots, keys, default, rows)


def hash_table_contains(slots, keys):
    return probe("hash_table_contains", slots, keys, None, None)


cdef object damaged_string(str call, index, data, offsets):
    begin, end = offsets[index : index + 2].tolist()
    if 0 <= begin <= end <= len(data):
        return ValueError(f"{call}: the probe for string {index} shows that the table is damaged.")
    return ValueError(
        f"{call}: the offsets are damaged: string {index} runs from {begin} to {end}, "
        f"in {len(data)} bytes."
    )


def check_strings(str call, data, offsets, bint read_offsets):
    cdef Text text
    TableCall.named(call).strings(&text, data, offsets)
    if read_offsets:
        starts, ends = offsets[:text.count], offsets[1:]
        bad = (starts < 0) | (starts > ends) | (ends > text.size)
        if bad.any():
            raise damaged_string(call, int(bad.byte().argmax()), data, offsets)


def hash_table_identify(slots, data, offsets, stored_data=None, stored_offsets=None):
    cdef TableCall call = TableCall.named("hash_table_identify")
    cdef IdentifyJob job
    call.table(&job.table, slots)
    shape = call.strings(&job.strings, data, offsets)
    job.stored.offsets, job.stored.width = NULL, 0
    if (stored_data is None) != (stored_offsets is None):
        raise ValueError(f"{call.name}: pass both stored_data and stored_offsets, or neither.")
    if stored_data is not None:
        call.strings(&job.stored, stored_data, stored_offsets)
    out = call.allocate(shape, torch_int64)
    job.out = <uint64_t*>call.view.data
    if job.strings.count:
        at = launch("identify", &job, call.held, IF_FREE, (slots, stored_data, stored_offsets))
        if at is not None:
            raise damaged_string(call.name, at, data, offsets)
    return out


def hash_table_identify_tuples(slots, keys, stored=None):
    cdef TableCall call = TableCall.named("hash_table_identify_tuples")
    cdef IdentifyJob job
    call.table(&job.table, slots)
    shape = call.tuples(&job.strings, "keys", keys)
    job.stored.offsets, job.stored.width = NULL, 0
    if stored is not None:
        call.tuples(&job.stored, "stored", stored)
        if stored.dtype is not torch_int64 or call.shape()[1:] != (job.strings.width // 8,):
            raise ValueError(
                f"{call.name}: stored must be int64 in shape (n, {job.strings.width // 8}), but is "
                f"{described(stored)}."
            )
    out = call.allocate(shape, torch_int64)
    job.out = <uint64_t*>call.view.data
    if job.strings.count:
        at = launch("identify", &job, call.held, IF_FREE, (slots, stored))
        if at is not None:
            raise ValueError(f"{call.name}: the probe for key {at} shows the table to be damaged.")
    return out


def fingerprint_buckets(keys, offsets, needed, int64_t buckets, bint tuples=False):
    cdef TableCall call = TableCall.named("fingerprint_buckets")
    cdef BucketJob job
    call.keys(&job.keys, keys, offsets, tuples)
    job.needed, job.buckets = <uint8_t*>call.contiguous("needed", needed), buckets
    if needed.dtype is not torch_bool or call.count() != job.keys.count or buckets < 1:
        raise ValueError(
            f"{call.name}: needed must have a bool for each of the {job.keys.count} keys, and "
            f"buckets be positive, but it is {described(needed)}, and buckets is {buckets}."
        )
    out = call.allocate(call.shape(), torch_int64)
    job.out = <uint64_t*>call.view.data
    if job.keys.count:
        at = launch("assign_buckets", &job, call.held, IF_FREE)
        if at is not None and offsets is not None:
            raise damaged_string(call.name, at, keys, offsets)
    return out


def take_strings(data, offsets, rows, default):
    cdef TableCall call = TableCall.named("take_strings")
    cdef Text text
    cdef Strided numbers
    cdef CopyJob job
    call.strings(&text, data, offsets)
    call.integers(&numbers, "rows", rows)
    job.source, job.fallback, job.count = text.data, call.utf8("default", default), numbers.count
    rows = rows.flatten().long()
    absent, places = rows < 0, rows.clamp(0, text.count)
    starts = offsets.index_select(0, places).long()
    ends = offsets.index_select(0, places.add_(1).clamp_(max=text.count)).long()
    lengths = ends - starts
    bad = ((rows >= text.count) | ((starts | lengths) < 0) | (ends > text.size)) > absent
    if bad.any():
        row = int(rows[bad][0])
        if row >= text.count:
            raise ValueError(f"take_strings: rows asks for string {row}, of {text.count}.")
        raise damaged_string(call.name, row, data, offsets)
    new_offsets = starts.new_zeros(job.count + 1)
    torch.cumsum(lengths.masked_fill_(absent, len(default)), 0, out=new_offsets[1:])
    job.starts = <int64_t*>call.contiguous("starts", starts.masked_fill_(absent, -1))
    job.offsets = <int64_t*>call.contiguous("offsets", new_offsets)
    out = call.allocate((int(new_offsets[job.count]),), torch_uint8)
    job.out = <uint8_t*>call.view.data
    if call.count():
        launch("copy_strings", &job, call.held, NEVER)
    return out, new_offsets


def distinct(keys, offsets, bint tuples, bint with_counts, int64_t ranks):
    cdef TableCall call = TableCall.named("unique")
    cdef DistinctJob job
    call.keys(&job.keys, keys, offsets, tuples)
    if job.keys.count > MOST_NUMBERED:
        raise ValueError(
            f"unique: it takes up to {MOST_NUMBERED:,} keys, but there are {job.keys.count:,}."
        )
    inverse = call.allocate((job.keys.count,), torch_int64)
    job.inverse = <int64_t*>call.view.data
    firsts = call.allocate((job.keys.count,), torch_int64)
    job.index = <int64_t*>call.view.data
    counts = call.allocate((job.keys.count * with_counts,), torch_int64)
    job.counts = <int64_t*>call.view.data if with_counts else NULL
    if not job.keys.count:
        return inverse, firsts, counts, [0] * ranks
    sizes = call.allocate((ranks,), torch_int64)
    job.sizes, job.ranks, job.seed = <int64_t*>call.view.data, ranks, <int64_t>new_seed()
    while launch("distinct", &job, call.held, IF_FREE) is not None:
        job.seed = <int64_t>new_seed()  # Two keys had one hash under the last.
    sizes = sizes.tolist()
    size = sum(sizes)
    return inverse, firsts.resize_(size), counts.resize_(size) if with_counts else counts, sizes


def unique(keys, offsets, bint tuples, bint with_counts):
    if offsets is not None:
        check_strings("unique", keys, offsets, True)
    inverse, firsts, counts, sizes = distinct(keys, offsets, tuples, with_counts, 1)
    if sizes[0] < inverse.numel():  # Copies let go of the memory that they do not use.
        return inverse, firsts.clone(), counts.clone() if with_counts else counts
    return inverse, firsts, counts


def isin(elements, test_elements):
    cdef TableCall call = TableCall.named("isin")
    cdef Strided strided
    call.integers(&strided, "elements", elements)
    call.integers(&strided, "test_elements", test_elements)
    if 0 < strided.count <= FEW_TESTS and elements.dtype is test_elements.dtype:
        first, *others = as_signed(test_elements).flatten().unbind()
        elements = as_signed(elements)
        found = torch.eq(elements, first, out=call.allocate(tuple(elements.shape), torch_bool))
        for other in others:
            found |= elements == other
        return found
    found = probe("isin", build("isin", test_elements, None, new_seed()), elements, None, None)
    if (elements.dtype is torch_uint64) != (test_elements.dtype is torch_uint64):
        found &= elements.long() >= 0  # The kernels compare bits.
    return found


def index_hashed(keys, offsets, int64_t seed):
    if offsets is None:
        identify, parts = hash_table_identify_tuples, (keys.long(),)
    else:  # On a GPU, damaged strings would share an identity under every seed.
        check_strings("hash_table_identify", keys, offsets, True)
        identify, parts = hash_table_identify, (keys, offsets)
    ids = identify(build("table", keys.new_empty(0), None, seed), *parts)
    slots = hash_table_build(ids, None, seed)
    repeats = int(slots[0, SIZE]) < ids.numel()
    return None if repeats and (identify(slots, *parts, *parts) == IMPOSTOR).any() else (ids, slots)


def isin_strings(data, offsets, test_data, test_offsets):
    cdef TableCall call = TableCall.named("isin")
    cdef Text text
    call.strings(&text, data, offsets)
    call.strings(&text, test_data, test_offsets)
    indexed = None
    while indexed is None:
        indexed = index_hashed(test_data, test_offsets, new_seed())
    ids = hash_table_identify(indexed[1], data, offsets, test_data, test_offsets)
    return probe("isin", indexed[1], ids, None, None)


def add_rows(totals, values, numbers, order, ends):
    cdef TableCall call = TableCall.named("add")
    cdef SumJob job
    job.totals.data, job.totals.must_resolve = call.contiguous("totals", totals), False
    job.totals.dtype, job.totals.count = CODES[totals.dtype], call.count()
    job.values = call.contiguous("values", values)
    job.numbers = <int64_t*>call.contiguous("numbers", numbers)
    job.order = <int64_t*>call.contiguous("order", order)
    job.ends = <int64_t*>call.contiguous("ends", ends)
    job.count, job.width = numbers.numel(), values.numel() // numbers.numel()
    launch("add_rows", &job, call.held, NEVER)


def find_rows(
    slots, rows, ids, offsets, bint tuples, identities, int64_t own_rows, int64_t buckets,
    totals=None, usage=None, times=None, uint64_t step=0, bint stops_at_unknown=False,
):
    cdef TableCall call = TableCall.named("embedding")
    cdef RowsJob job
    call.table(&job.table, slots)
    job.rows.width = 0
    if rows is not None:
        call.values(&job.rows, "rows", rows, -1)
    shape = call.keys(&job.ids, ids, offsets, tuples)
    if identities is ids:
        job.identities = job.ids.integers
    else:
        call.integers(&job.identities, "identities", identities)
        shape = call.shape()
    job.own_rows, job.buckets, job.step = own_rows, buckets, min(step, <uint64_t>0xFFFFFFFF)
    out = call.allocate(shape, torch_int64)
    job.out, job.totals, job.usage = <int64_t*>call.view.data, <Totals*>NULL, <Usage*>NULL
    if totals is not None:  # Nobody else holds these two, so their storage needs no check.
        call.add("totals", totals)
        job.totals = <Totals*>call.view.data
        call.add("usage", usage)
        job.usage = <Usage*>call.view.data
        if call.count() < own_rows:
            raise ValueError(f"embedding: usage needs {own_rows} rows, but has {call.count()}.")
    job.times = <int64_t*>call.contiguous("times", times)
    if not job.ids.count:
        return out, False
    cdef Report report = ALWAYS if stops_at_unknown else NEVER
    return out, launch("find_rows", &job, call.held, report, (slots, rows)) is not None
