"""The job of each kernel, filled in from Python arguments. The CPU and CUDA take the same jobs.

A `view` comes from torchmx._backend.views. Other tensors are contiguous. Shapes are checked.
"""
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t

from common cimport ALIAS, FOLD_IN, MULTINOMIAL, POISSON, RACE, SPLIT, Keys, Samples, Strided


cdef extern from "key_rule.h" namespace "tmx" nogil:
    cppclass DeriveJob:
        Strided parents, data
        uint64_t* children
        int stream
        void derive(int64_t i)


cdef extern from "poisson_rule.h" namespace "tmx" nogil:
    cppclass PoissonJob:
        Strided rates
        Keys keys
        Samples out
        int64_t draws


cdef extern from "multinomial_rule.h" namespace "tmx" nogil:
    cppclass MultinomialJob:
        Strided weights
        Keys keys
        Samples out
        int64_t rows, categories, draws
        bint normalized


cdef extern from "categorical_rule.h" namespace "tmx" nogil:
    enum:
        TEMPERATURE
        TOP_K
        TOP_P
        MIN_P
        SETTINGS

    double neutral_setting(int which)

    cppclass CategoricalJob:
        Strided logits
        Strided settings[SETTINGS]
        double constants[SETTINGS]
        Keys keys
        Samples out
        float* log_probs
        double* cuts
        int64_t rows, categories, draws
        bint replacement, weighted
        bint may_apply(int which)
        double masked()
        bint is_usable(double largest)


cdef extern from "alias_rule.h" namespace "tmx" nogil:
    ctypedef struct AliasCell:
        pass

    cppclass AliasJob:
        const AliasCell* cells
        int64_t count
        Keys keys
        Samples out
        const AliasCell* cell_of(uint32_t head)
        int64_t sample(int64_t draw, uint32_t head)


cdef extern from "table.h" namespace "tmx" nogil:
    const uint64_t TABLE_LAYOUT, EMPTY, REMOVED, HEADER_TAGS, NO_ROW
    const int64_t MAX_PROBES
    enum:
        SLOTS
        PAYLOAD
        ROW
        PRESENCE
        BUILD
        REHASH
        INSERT
        REMOVE

    ctypedef struct Bucket:
        uint64_t tag[SLOTS]
        uint64_t payload[SLOTS]

    ctypedef struct Header:
        uint64_t layout, seed, size, crowded
        uint64_t present[2]
        uint64_t payload[2]

    cppclass Table:
        Header* header
        Bucket* buckets
        int64_t bucket_count
        int64_t home(uint64_t tag)
        int64_t after(int64_t bucket)

    cppclass Values:
        char* data
        int64_t width, count
        uint64_t load(int64_t i)
        void store(int64_t i, uint64_t payload)

    cppclass ChangeJob:
        Table table
        Strided keys
        Values values
        uint64_t seed
        int change
        uint64_t tag_of(int64_t key)
        uint64_t payload_of(int64_t i)

    cppclass LookupJob:
        Table table
        Strided keys
        int answer
        Values rows, fallback, out


cdef extern from "fingerprint.h" namespace "tmx" nogil:
    ctypedef struct Span:
        const uint8_t* data
        int64_t length

    cppclass Text:
        const uint8_t* data
        const void* offsets
        int64_t size, count
        bint wide
        const void* offset_address(int64_t i)
        Span at(uint64_t i)

    cppclass IdentifyJob:
        Table table
        Text strings, stored
        uint64_t* out

    cppclass BucketJob:
        Text strings
        Strided integers
        const uint8_t* needed
        uint64_t buckets
        uint64_t* out
        int64_t count
        bint assign(int64_t i)

    cppclass CopyJob:
        const uint8_t* source
        const uint8_t* fallback
        const int64_t* starts
        const int64_t* offsets
        uint8_t* out
        int64_t count
        void copy(int64_t i)


cdef inline char* address_of(tensor, int64_t extent) except? NULL:
    """Refuse a storage that was freed or shrunk under its tensor, as FSDP does to parameters."""
    cdef char* address = <char*><uintptr_t>tensor.data_ptr()
    cdef int64_t needed = (<int64_t>tensor.storage_offset() + extent) * <int64_t>tensor.itemsize
    if extent and (address == NULL or <int64_t>tensor.untyped_storage().nbytes() < needed):
        raise ValueError(
            f"torchmx: a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, "
            "but its storage has been freed or resized."
        )
    return address


cdef inline char* all_of(tensor) except? NULL:
    return address_of(tensor, tensor.numel())


cdef inline char* output_of(tensor) except? NULL:
    """For a result, which is new or has been through `check_storage`."""
    return <char*><uintptr_t>tensor.data_ptr()


cdef inline int set_strided(Strided* strided, tuple view) except -1:
    """Drop dimensions of length 1 and merge those that lie end to end."""
    cdef int64_t size, stride, extent = 1
    cdef int last = 0
    tensor, strided.dtype = view
    strided.count = strided.sizes[0] = strided.strides[0] = 1
    sizes, strides = tensor.shape, tensor.stride()
    for dim in range(len(strides) - 1, -1, -1):
        size, stride = sizes[dim], strides[dim]
        if size == 1:
            continue
        if strided.count == 1:
            strided.sizes[0], strided.strides[0] = size, stride
        elif stride == strided.sizes[last] * strided.strides[last]:
            strided.sizes[last] *= size
        else:
            last += 1
            strided.sizes[last], strided.strides[last] = size, stride
        strided.count *= size
        extent += (size - 1) * stride
    strided.dims = last + 1
    strided.data = address_of(tensor, extent if strided.count else 0)
    return 0


cdef inline int set_samples(Samples* out, tuple view) except -1:
    tensor, out.dtype = view
    out.count = tensor.numel()
    out.data = output_of(tensor)
    return 0


cdef inline int set_keys(Keys* keys, key, int stream, int64_t rows, int64_t draws) except -1:
    """For `draws` uniform numbers a row. `key` is a tensor of keys, or the bytes of one."""
    cdef int64_t words = 2
    if type(key) is bytes:
        keys.data, keys.words = <uint64_t*><char*><bytes>key, 2
    else:
        words = key.numel()
        keys.data, keys.words = <uint64_t*>address_of(key, words), key.size(-1)
    keys.draws_per_row, keys.draws_per_key = draws, rows // (words // keys.words) * draws
    keys.stream, keys.skipped = stream, 0
    return 0


cdef inline int set_table(Table* table, slots) except -1:
    table.header = <Header*>all_of(slots)
    table.buckets = <Bucket*>table.header + 1
    table.bucket_count = slots.shape[0] - 1
    return 0


cdef inline int set_values(Values* values, tensor, int64_t width) except -1:
    values.width = width
    values.data = NULL
    values.count = 0
    if tensor is not None:
        values.data = all_of(tensor)
        values.count = tensor.nbytes // width
    return 0


cdef inline int set_derive_job(DeriveJob* job, parents, data, children, bint split) except -1:
    set_strided(&job.parents, parents)
    set_strided(&job.data, data)
    job.children = <uint64_t*>output_of(children)
    job.stream = SPLIT if split else FOLD_IN
    return 0


cdef inline int set_poisson_job(PoissonJob* job, rates, key, out) except -1:
    set_strided(&job.rates, rates)
    set_samples(&job.out, out)
    job.draws = job.out.count // job.rates.count
    return set_keys(&job.keys, key, POISSON, job.rates.count, job.draws)


cdef inline int set_multinomial_job(
    MultinomialJob* job, weights, key, out, int64_t categories, bint normalized
) except -1:
    set_strided(&job.weights, weights)
    set_samples(&job.out, out)
    job.categories = categories
    job.rows = job.weights.count // categories
    job.draws = job.out.count // job.rows
    job.normalized = normalized
    return set_keys(&job.keys, key, MULTINOMIAL, job.rows, job.draws)


cdef inline int set_categorical_job(
    CategoricalJob* job, logits, settings, key, out, log_probs, cuts, bint replacement,
    bint weighted,
) except -1:
    set_strided(&job.logits, logits)
    for i in range(SETTINGS):
        job.settings[i].data = NULL
        if type(settings[i]) is tuple:
            set_strided(&job.settings[i], settings[i])
        else:
            job.constants[i] = neutral_setting(i) if settings[i] is None else settings[i]
    set_samples(&job.out, out)
    job.log_probs = <float*>(NULL if log_probs is None else output_of(log_probs))
    job.cuts = <double*>(NULL if cuts is None else output_of(cuts))
    job.categories = logits[0].shape[logits[0].dim() - 1]
    job.rows = job.logits.count // job.categories
    job.draws = job.out.count // job.rows
    job.replacement, job.weighted = replacement, weighted
    if replacement:
        return set_keys(&job.keys, key, MULTINOMIAL, job.rows, job.draws)
    return set_keys(&job.keys, key, RACE, job.rows, job.categories)


cdef inline int set_alias_job(AliasJob* job, table, key, out) except -1:
    job.cells, job.count = <AliasCell*>all_of(table), table.shape[0]
    set_samples(&job.out, out)
    return set_keys(&job.keys, key, ALIAS, job.out.count, 1)


cdef inline int set_change_job(
    ChangeJob* job, int change, slots, keys, values, int64_t seed
) except -1:
    job.change = change
    set_table(&job.table, slots)
    set_strided(&job.keys, keys)
    set_values(&job.values, values, 8 if values is None else values.itemsize)
    job.seed = <uint64_t>seed
    return 0


cdef inline int set_lookup_job(LookupJob* job, slots, keys, fallback, rows, out) except -1:
    cdef int64_t width = 1 if fallback is None else fallback.nbytes
    set_table(&job.table, slots)
    set_strided(&job.keys, keys)
    job.answer = PRESENCE if fallback is None else PAYLOAD if rows is None else ROW
    set_values(&job.fallback, fallback, width)
    set_values(&job.rows, rows, width)
    set_values(&job.out, out, width)
    return 0


cdef inline int set_text(Text* text, tuple strings) except -1:
    """`strings` is (data, offsets), or None."""
    text.offsets = NULL
    if strings is not None:
        data, offsets = strings
        text.data = <uint8_t*>all_of(data)
        text.offsets = all_of(offsets)
        text.size, text.count = data.numel(), offsets.numel() - 1
        text.wide = offsets.itemsize == 8
    return 0


cdef inline int set_identify_job(IdentifyJob* job, slots, strings, stored, out) except -1:
    set_table(&job.table, slots)
    set_text(&job.strings, strings)
    set_text(&job.stored, stored)
    job.out = <uint64_t*>all_of(out)
    return 0


cdef inline int set_bucket_job(BucketJob* job, strings, integers, needed, buckets, out) except -1:
    set_text(&job.strings, strings)
    if strings is None:
        set_strided(&job.integers, integers)
    job.needed = <uint8_t*>all_of(needed)
    job.buckets, job.count = buckets, out.numel()
    job.out = <uint64_t*>all_of(out)
    return 0


cdef inline int set_copy_job(CopyJob* job, source, fallback, starts, offsets, out) except -1:
    job.source = <uint8_t*>all_of(source)
    job.fallback = <uint8_t*>all_of(fallback)
    job.starts = <int64_t*>all_of(starts)
    job.offsets = <int64_t*>all_of(offsets)
    job.out = <uint8_t*>all_of(out)
    job.count = starts.numel()
    return 0
