# Tables and strings. `slots` is contiguous.
from libc.stdint cimport uint8_t

from tables.jobs cimport (PAYLOAD, PRESENCE, ROW, Bucket, BucketJob, ChangeJob, CopyJob,
                          DistinctJob, Header, IdentifyJob, KeyBatch, LookupJob, RowsJob, SumJob,
                          Table, Text, Totals, Usage, Values)


cdef int set_table(Table* table, slots, list held) except -1:
    table.header, table.bucket_count = <Header*>packed(slots, held), slots.size(0) - 1
    table.buckets = <Bucket*>table.header + 1
    return 0


cdef int set_values(Values* values, tensor, int64_t width, list held) except -1:
    values.data, values.width = packed(tensor, held), width
    values.count = 0 if tensor is None else tensor.nbytes // width
    return 0


cdef int set_text(Text* text, data, offsets, list held) except -1:
    """With no offsets, each key is a row of integers. With no data either, the text is absent."""
    text.offsets, text.width = packed(offsets, held), 0
    if offsets is not None:
        text.data, text.size = <uint8_t*>packed(data, held), data.numel()
        text.count, text.wide = offsets.numel() - 1, offsets.itemsize == 8
    elif data is not None:
        text.data, text.size = <uint8_t*>packed(data.long(), held), 8 * data.numel()
        text.width = 8 * data.size(-1)
        text.count = text.size // text.width
    return 0


cdef int set_key_batch(KeyBatch* batch, keys, offsets, bint tuples, list held) except -1:
    if tuples or offsets is not None:
        set_text(&batch.text, keys, offsets, held)
        batch.count = batch.text.count
    else:
        set_text(&batch.text, None, None, held)
        set_strided(&batch.integers, keys, held)
        batch.count = batch.integers.count
    return 0


def change_table(int change, slots, keys, values, int64_t seed):
    cdef ChangeJob job
    cdef list held = []
    job.change, job.seed = change, <uint64_t>seed
    set_strided(&job.keys, keys, held)
    set_values(&job.values, values, 8 if values is None else values.itemsize, held)
    set_table(&job.table, slots, held)
    launch("change_table", &job, held, NEVER)


def look_up(slots, keys, default, rows, out):
    cdef LookupJob job
    cdef list held = []
    cdef int64_t width = 1 if default is None else default.nbytes
    job.answer = PRESENCE if default is None else PAYLOAD if rows is None else ROW
    set_table(&job.table, slots, held)
    set_strided(&job.keys, keys, held)
    set_values(&job.fallback, default, width, held)
    set_values(&job.rows, rows, width, held)
    job.out.data, job.out.width, job.out.count = output(out, held), width, job.keys.count
    return launch("look_up", &job, held, IF_FREE, (slots, rows))


def identify(slots, data, offsets, stored_data, stored_offsets, out):
    cdef IdentifyJob job
    cdef list held = []
    set_table(&job.table, slots, held)
    set_text(&job.strings, data, offsets, held)
    set_text(&job.stored, stored_data, stored_offsets, held)
    job.out = <uint64_t*>output(out, held)
    return launch("identify", &job, held, IF_FREE, (slots, stored_data, stored_offsets))


def assign_buckets(keys, offsets, bint tuples, needed, uint64_t buckets, out):
    cdef BucketJob job
    cdef list held = []
    set_key_batch(&job.keys, keys, offsets, tuples, held)
    job.needed, job.buckets = <uint8_t*>packed(needed, held), buckets
    job.out = <uint64_t*>output(out, held)
    return launch("assign_buckets", &job, held, IF_FREE)


def copy_strings(source, default, starts, offsets, out):
    cdef CopyJob job
    cdef list held = []
    job.source, job.fallback = <uint8_t*>packed(source, held), <uint8_t*>packed(default, held)
    job.starts, job.offsets = <int64_t*>packed(starts, held), <int64_t*>packed(offsets, held)
    job.out, job.count = <uint8_t*>output(out, held), starts.numel()
    launch("copy_strings", &job, held, NEVER)


def distinct(keys, offsets, bint tuples, int64_t seed, sizes, inverse, index, counts):
    cdef DistinctJob job
    cdef list held = []
    set_key_batch(&job.keys, keys, offsets, tuples, held)
    job.seed, job.ranks, job.sizes = <uint64_t>seed, sizes.numel(), <int64_t*>output(sizes, held)
    job.inverse, job.index = <int64_t*>output(inverse, held), <int64_t*>output(index, held)
    job.counts = <int64_t*>output(counts, held)
    return launch("distinct", &job, held, IF_FREE)


def add_rows(totals, values, numbers, order, ends):
    cdef SumJob job
    cdef list held = []
    set_samples(&job.totals, totals, held)
    job.values, job.numbers = packed(values, held), <int64_t*>packed(numbers, held)
    job.order, job.ends = <int64_t*>packed(order, held), <int64_t*>packed(ends, held)
    job.count, job.width = numbers.numel(), values.numel() // numbers.numel()
    launch("add_rows", &job, held, NEVER)


def find_rows(
    slots, rows, ids, offsets, bint tuples, identities, int64_t own_rows, int64_t buckets, out,
    totals=None, usage=None, times=None, uint32_t step=0, bint stops_at_unknown=False,
):
    cdef RowsJob job
    cdef list held = []
    set_table(&job.table, slots, held)
    job.rows.width = 0
    if rows is not None:
        set_values(&job.rows, rows, 8, held)
    set_key_batch(&job.ids, ids, offsets, tuples, held)
    if identities is ids:
        job.identities = job.ids.integers
    else:
        set_strided(&job.identities, identities, held)
    job.own_rows, job.buckets, job.out = own_rows, buckets, <int64_t*>output(out, held)
    job.totals, job.usage = <Totals*>output(totals, held), <Usage*>output(usage, held)
    job.times, job.step = <int64_t*>packed(times, held), step
    return launch("find_rows", &job, held, ALWAYS if stops_at_unknown else NEVER, (slots, rows))
