# The bodies of the ops of tables, strings and sets, which torchmx/_ops/tables/ registers.
import secrets
import zlib

from torchmx._arguments.dtypes import as_signed
from torchmx._native.constants import CROWDED, IMPOSTOR, SIZE

from tables.jobs cimport (BUILD, MOST_NUMBERED, PAYLOAD, PRESENCE, REHASH, ROW, BucketJob,
                          ChangeJob, CopyJob, DistinctJob, IdentifyJob, LookupJob, RowsJob,
                          Span, StringLookupJob, SumJob, Totals, Usage, scrambled)

include "table_arguments.pxi"


cdef enum:
    BRIEF = 1024  # A kernel keeps the GIL for fewer keys or bytes than this.
    FEW_TESTS = 3  # Comparing with so few test elements, one by one, is quicker than hashing.

# Slots hold only the bits of values. Once a build has succeeded, the header's `crowded` word is
# free, and records their dtype as one of these even numbers. In older slots it is 0.
cdef dict dtype_marks = {x: 2 * zlib.crc32(str(x).encode()) for x in BY_NAME.values()}


def new_seed():
    """From the system, so that no set of keys is slow every time."""
    return secrets.randbits(64) - 2**63


cdef uint64_t last_hidden_seed = secrets.randbits(64)


cdef uint64_t hidden_seed() noexcept:
    """For a small table that nobody sees, where a system call would be a tenth of the work."""
    global last_hidden_seed
    last_hidden_seed = scrambled(last_hidden_seed + 1)
    return last_hidden_seed


def change_table(int change, slots, keys, values, int64_t seed):
    cdef TableCall call = TableCall.named("hash table")
    cdef ChangeJob job
    job.change, job.seed = change, <uint64_t>seed
    call.table(&job.table, slots)
    call.integers(&job.keys, "keys", keys)
    call.values(&job.values, "values", values, -1)
    cdef bint is_brief = job.keys.count < BRIEF and change != REHASH
    launch("change_table", &job, call.held, NEVER, (), is_brief)


def size_of_table(slots):
    """It waits for the device."""
    cdef TableCall call = TableCall.named("hash table")
    cdef Table table
    call.table(&table, slots)
    return table.header.size if call.runs_on_host() else int(slots[0, SIZE])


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
    call.sizes = [<object>job.keys.count * 5 // 8 + 2, sizeof(Bucket) // 8]
    slots = call.allocate(int64)
    call.table(&job.table, slots)
    launch("change_table", &job, call.held, NEVER)
    return slots


def hash_table_build(keys, values=None, seed=None):
    seed = new_seed() if seed is None else seed
    slots = build("hash_table_build", keys, values, seed)
    crowded = slots[0, CROWDED]
    if devices.backend_of(slots).can_wait(slots) and crowded:
        raise ValueError(f"hash_table_build: the keys collide under seed {seed}. Use another.")
    crowded.fill_(dtype_marks[int64 if values is None else values.dtype])
    return slots


cdef object damaged_string(str call, index, data, offsets):
    if offsets is not None:
        begin, end = offsets[index : index + 2].tolist()
        if not 0 <= begin <= end <= len(data):
            return ValueError(
                f"{call}: the offsets are damaged: string {index} runs from {begin} to {end}, "
                f"in {len(data)} bytes."
            )
    return ValueError(f"{call}: the probe for key {index} shows that the table is damaged.")


cdef int read_hashed(
    TableCall call, Text* strings, Text* own, keys, offsets, stored, stored_offsets
) except -1:
    """Point at strings or tuples and at those of the table, and give the result their shape."""
    own.offsets, own.width = NULL, 0
    if (stored is None or offsets is None) != (stored_offsets is None):
        raise ValueError(f"{call.name}: stored strings need offsets, and only strings have any.")
    if offsets is not None:
        call.strings(strings, keys, offsets)
        call.sizes.push_back(strings.count)
        if stored is not None:
            call.strings(own, stored, stored_offsets)
        return 0
    call.tuples(strings, "keys", keys)
    call.add_sizes(call.view.dims - 1)
    if stored is not None:
        call.tuples(own, "stored", stored)
        if call.view.dims != 2 or own.width != strings.width:
            raise ValueError(
                f"{call.name}: stored must have shape (n, {strings.width // 8}), but is "
                f"{described(stored)}."
            )
    return 0


def hash_table_identify(slots, data, offsets, stored_data=None, stored_offsets=None):
    return identify("hash_table_identify", slots, data, offsets, stored_data, stored_offsets)


cdef object identify(str name, slots, keys, offsets, stored, stored_offsets):
    """The integer under which a table has each string or tuple, or would have it."""
    cdef TableCall call = TableCall.named(name)
    cdef IdentifyJob job
    call.table(&job.table, slots)
    read_hashed(call, &job.strings, &job.stored, keys, offsets, stored, stored_offsets)
    out = call.allocate(int64)
    job.out = <uint64_t*>call.view.data
    if job.strings.count:
        own = slots, stored, stored_offsets
        is_brief = job.strings.size + job.strings.count < BRIEF
        at = launch("identify", &job, call.held, IF_FREE, own, is_brief)
        if at is not None:
            raise damaged_string(call.name, at, keys, offsets)
    return out


def hash_table_identify_tuples(slots, keys, stored=None):
    return hash_table_identify(slots, keys, None, stored, None)


cdef object probe(str name, slots, keys, default, rows, offsets, stored, stored_offsets):
    """The value of each key, or with no `default` whether there is one."""
    cdef TableCall call = TableCall.named(name)
    cdef StringLookupJob whole
    cdef LookupJob* job = &whole.lookup
    cdef int64_t number
    job.answer = PRESENCE if default is None else PAYLOAD if rows is None else ROW
    call.table(&job.table, slots)
    if stored is None and (offsets is not None or stored_offsets is not None):
        raise ValueError(f"{name}: to find strings, it needs the table's own as stored.")
    if stored is not None and not call.runs_on_host():
        keys = identify(name, slots, keys, offsets, stored, stored_offsets)
        offsets = stored = None
    if stored is not None:
        read_hashed(call, &whole.strings, &whole.stored, keys, offsets, stored, stored_offsets)
        job.keys.count = whole.strings.count
    else:
        call.integers(&job.keys, "keys", keys)
        call.add_sizes(call.view.dims)
    cdef int batch_dims = call.sizes.size()
    if type(default) is int and call.runs_on_host():
        number, dtype = default, int64
        job.fallback.data, job.fallback.width, job.fallback.count = <char*>&number, 8, 1
    else:
        default = slots.new_full((), default) if type(default) is int else default
        call.values(&job.fallback, "default", default, 0)
        dtype = boolean if default is None else default.dtype
        call.add_sizes(0 if default is None else call.view.dims)
    cdef int value_dims = call.sizes.size() - batch_dims
    call.values(&job.rows, "rows", rows, 1)
    if job.answer == PAYLOAD and (value_dims or job.fallback.width > 8):
        raise ValueError(
            f"{name}: without rows, default must be a scalar of up to 8 bytes, not "
            f"{described(default)}."
        )
    if job.answer == ROW and not (
        rows.dtype is dtype and call.view.dims == value_dims + 1
        and starts_with(call.view.sizes + 1, value_dims, call.sizes.data() + batch_dims, value_dims)
    ):
        raise ValueError(
            f"{name}: default must be like one row, {rows.dtype} of shape {tuple(rows.shape[1:])}, "
            f"but is {dtype} of shape {tuple(call.sizes)[batch_dims:]}."
        )
    if job.answer != PRESENCE and call.device_type == DLPACK_CPU:
        check_payloads(job.table.header.crowded, dtype if rows is None else int64, rows)
    out = call.allocate(dtype)
    job.out.data, job.out.count = call.view.data, job.keys.count
    job.out.width = 1 if default is None else job.fallback.width
    if call.count():
        if stored is None:
            at = launch("look_up", job, call.held, IF_FREE, (slots, rows), call.count() < BRIEF)
        else:
            is_brief = whole.strings.size + call.count() < BRIEF
            at = launch("look_up_strings", &whole, call.held, IF_FREE, (), is_brief)
        if at is not None and job.answer == ROW:  # A damaged table raises in this second probe.
            row = probe(name, slots, keys, -1, None, offsets, stored, stored_offsets).flatten()[at]
            raise ValueError(
                f"{name}: the key at position {at} has row {int(row)}, but rows has {len(rows)}. "
                "Pass a row for each key that the table was built from."
            )
        if at is not None and stored is not None:
            raise damaged_string(name, at, keys, offsets)
        if at is not None:
            raise ValueError(
                "hash table: slots is damaged, or not from hash_table_build: the probe for the "
                f"key at position {at} found no valid entry or end."
            )
    return out


cdef int check_payloads(uint64_t mark, dtype, rows) except -1:
    if mark and mark != <uint64_t>dtype_marks[dtype]:
        for own in [x for x in dtype_marks if dtype_marks[x] == mark]:
            given = f"default is {dtype}" if rows is None else "they must be int64 to number rows"
            raise TypeError(f"hash_table_lookup: the table's values are {own}, but {given}.")
    return 0


def hash_table_lookup(
    slots, keys, default not None, rows=None, offsets=None, stored=None, stored_offsets=None
):
    return probe("hash_table_lookup", slots, keys, default, rows, offsets, stored, stored_offsets)


def hash_table_contains(slots, keys, offsets=None, stored=None, stored_offsets=None):
    return probe("hash_table_contains", slots, keys, None, None, offsets, stored, stored_offsets)


def check_strings(str name, data, offsets, bint read_offsets):
    cdef TableCall call = TableCall.named(name)
    cdef Text text
    cdef int64_t i
    call.strings(&text, data, offsets)
    if read_offsets and call.runs_on_host():
        for i in range(text.count):
            if text.at(i).length < 0:
                raise damaged_string(name, i, data, offsets)
    elif read_offsets:
        starts, ends = offsets[:text.count], offsets[1:]
        bad = (starts < 0) | (starts > ends) | (ends > text.size)
        if bad.any():
            raise damaged_string(name, int(bad.byte().argmax()), data, offsets)


def fingerprint_buckets(keys, offsets, needed, int64_t buckets, bint tuples=False):
    cdef TableCall call = TableCall.named("fingerprint_buckets")
    cdef BucketJob job
    call.keys(&job.keys, keys, offsets, tuples)
    job.needed, job.buckets = <uint8_t*>call.contiguous("needed", needed), buckets
    if needed.dtype is not boolean or call.count() != job.keys.count or buckets < 1:
        raise ValueError(
            f"{call.name}: needed must have a bool for each of the {job.keys.count} keys, and "
            f"buckets be positive, but it is {described(needed)}, and buckets is {buckets}."
        )
    call.add_sizes(call.view.dims)
    return assign_buckets(call, &job, keys, offsets)


def fingerprint(keys, offsets=None, bint tuples=False):
    cdef TableCall call = TableCall.named("fingerprint")
    cdef BucketJob job
    call.keys(&job.keys, keys, offsets, tuples)
    job.needed, job.buckets = <uint8_t*>NULL, 0
    if offsets is None:
        call.add_sizes(call.view.dims - tuples)
    else:
        call.sizes.push_back(job.keys.count)
    return assign_buckets(call, &job, keys, offsets)


cdef object assign_buckets(TableCall call, BucketJob* job, keys, offsets):
    out = call.allocate(int64)
    job.out = <uint64_t*>call.view.data
    cdef int64_t size = job.keys.text.size if job.keys.text.is_given() else 0
    if job.keys.count:
        at = launch("assign_buckets", job, call.held, IF_FREE, (), job.keys.count + size < BRIEF)
        if at is not None and offsets is not None:
            raise damaged_string(call.name, at, keys, offsets)
    return out


cdef int64_t place_on_host(
    const Text* text, const int64_t* rows, int64_t count, int64_t default_length,
    int64_t* starts, int64_t* offsets,
) noexcept nogil:
    """Fill in where each string is copied from and to. Return the place of a bad row, or -1."""
    cdef Span span
    cdef int64_t i
    offsets[0] = 0
    for i in range(count):
        starts[i], span.length = -1, default_length
        if rows[i] >= 0:
            span = text.at(rows[i])
            starts[i] = span.data - text.data
        if span.length < 0:
            return i
        offsets[i + 1] = offsets[i] + span.length
    return -1


cdef int64_t place_on_device(
    const Text* text, own_offsets, rows, int64_t default_length, starts, offsets
) except -2:
    """The same by torch's ops."""
    absent, places = rows < 0, rows.clamp(0, text.count)
    starts.copy_(own_offsets[places])
    ends = own_offsets[places.add_(1).clamp_(max=text.count)].long()
    bad = ~absent & ((rows >= text.count) | (starts < 0) | (starts > ends) | (ends > text.size))
    if bad.any():
        return int(bad.byte().argmax())
    lengths = (ends - starts).masked_fill_(absent, default_length)
    torch.cumsum(lengths, 0, out=offsets.zero_()[1:])
    starts.masked_fill_(absent, -1)
    return -1


def take_strings(data, offsets, rows, default):
    cdef TableCall call = TableCall.named("take_strings")
    cdef Text text
    cdef CopyJob job
    cdef int64_t bad
    call.strings(&text, data, offsets)
    job.source, job.fallback = text.data, call.utf8("default", default)
    cdef int64_t default_length = call.count()
    checks.check_integers(call.name, "rows", rows)
    rows = rows.long()
    cdef const int64_t* numbers = <int64_t*>call.contiguous("rows", rows)
    job.count = call.count()
    starts = call.allocate(int64, job.count)
    job.starts = <int64_t*>call.view.data
    new_offsets = call.allocate(int64, job.count + 1)
    job.offsets = <int64_t*>call.view.data
    if call.runs_on_host():
        with nogil:
            bad = place_on_host(
                &text, numbers, job.count, default_length, <int64_t*>job.starts,
                <int64_t*>job.offsets,
            )
    else:
        bad = place_on_device(&text, offsets, rows.flatten(), default_length, starts, new_offsets)
    if bad >= 0:
        row = int(rows.flatten()[bad])
        if row >= text.count:
            raise ValueError(f"take_strings: rows asks for string {row}, of {text.count}.")
        raise damaged_string(call.name, row, data, offsets)
    size = job.offsets[job.count] if call.runs_on_host() else int(new_offsets[job.count])
    out = call.allocate(uint8, size)
    job.out = <uint8_t*>call.view.data
    if call.count():
        launch("copy_strings", &job, call.held, NEVER)
    return out, new_offsets


def distinct(keys, offsets, bint tuples, bint with_counts, int64_t ranks, bint with_inverse=True):
    """The last result is the size for each rank, in a tensor if reading it would mean a wait."""
    cdef TableCall call = TableCall.named("unique")
    cdef DistinctJob job
    cdef int64_t size
    call.keys(&job.keys, keys, offsets, tuples)
    if job.keys.count > MOST_NUMBERED:
        raise ValueError(
            f"unique: it takes up to {MOST_NUMBERED:,} keys, but there are {job.keys.count:,}."
        )
    inverse = call.allocate(int64, job.keys.count)
    job.inverse = <int64_t*>call.view.data
    firsts = call.allocate(int64, job.keys.count)
    job.index = <int64_t*>call.view.data
    counts = call.allocate(int64, job.keys.count * with_counts)
    job.counts = <int64_t*>call.view.data if with_counts else NULL
    if not job.keys.count:
        return inverse, firsts, counts, [0] * ranks
    job.sizes, job.ranks, sizes = &size, ranks, None
    if ranks > 1 or not call.runs_on_host():
        sizes = call.allocate(int64, ranks)
        job.sizes = <int64_t*>call.view.data
    job.wants_inverse = with_inverse or job.keys.text.is_given()  # Repeats are compared by it.
    cdef bint is_brief = job.keys.count < BRIEF and not job.keys.text.is_given()
    while True:  # Until no two keys have one hash.
        job.seed = hidden_seed() if is_brief else <uint64_t><int64_t>new_seed()
        if launch("distinct", &job, call.held, IF_FREE, (), is_brief) is None:
            return inverse, firsts, counts, [size] if sizes is None else sizes


def unique(keys, offsets, bint tuples, bint with_counts, bint with_inverse=True):
    if offsets is not None:
        check_strings("unique", keys, offsets, True)
    inverse, firsts, counts, sizes = distinct(keys, offsets, tuples, with_counts, 1, with_inverse)
    size = int(sizes[0])
    return (
        inverse if with_inverse else shortened(inverse, 0),
        shortened(firsts, size),
        shortened(counts, size) if with_counts else counts,
    )


cdef object shortened(vector, int64_t length):
    """In a copy if that lets go of much memory."""
    cdef int64_t spare = vector.numel() - length
    if not spare:
        return vector
    return vector.resize_(length) if spare < BRIEF else vector.narrow_copy(0, 0, length)


def isin(elements, test_elements):
    cdef TableCall call = TableCall.named("isin")
    cdef Strided strided
    call.integers(&strided, "elements", elements)
    call.integers(&strided, "test_elements", test_elements)
    if 0 < strided.count <= FEW_TESTS and elements.dtype is test_elements.dtype:
        first, *others = as_signed(test_elements).flatten().unbind()
        elements, call.sizes = as_signed(elements), elements.shape
        found = torch.eq(elements, first, out=call.allocate(boolean))
        for other in others:
            found |= elements == other
        return found
    found = hash_table_contains(build("isin", test_elements, None, new_seed()), elements)
    if (elements.dtype is uint64) != (test_elements.dtype is uint64):
        found &= elements.long() >= 0  # The kernels compare bits.
    return found


def index_hashed(keys, offsets, int64_t seed):
    if offsets is not None:  # On a GPU, damaged strings would share an identity under every seed.
        check_strings("hash_table_identify", keys, offsets, True)
    ids = hash_table_identify(build("table", keys.new_empty(0), None, seed), keys, offsets)
    slots = hash_table_build(ids, None, seed)
    if int(slots[0, SIZE]) < ids.numel():
        if (hash_table_identify(slots, keys, offsets, keys, offsets) == IMPOSTOR).any():
            return None
    return ids, slots


def isin_strings(data, offsets, test_data, test_offsets):
    cdef TableCall call = TableCall.named("isin")
    cdef Text text
    call.strings(&text, data, offsets)
    call.strings(&text, test_data, test_offsets)
    indexed = None
    while indexed is None:
        indexed = index_hashed(test_data, test_offsets, new_seed())
    return hash_table_contains(indexed[1], data, offsets, test_data, test_offsets)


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
    call.keys(&job.ids, ids, offsets, tuples)
    if identities is ids:
        job.identities = job.ids.integers
    else:
        call.integers(&job.identities, "identities", identities)
    call.add_sizes(call.view.dims)
    job.own_rows, job.buckets, job.step = own_rows, buckets, min(step, <uint64_t>0xFFFFFFFF)
    out = call.allocate(int64)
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
        return out, 0
    cdef Report report = ALWAYS if stops_at_unknown else NEVER
    cdef bint is_brief = job.ids.count < BRIEF and offsets is None
    found = launch("find_rows", &job, call.held, report, (slots, rows), is_brief)
    return out, 0 if found is None else ALL_GOOD - <int64_t>found
