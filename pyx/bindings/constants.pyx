"""The constants of csrc/ that Python needs too. No Python file repeats one."""
from libc.stdint cimport int64_t, uint64_t

cimport base.common as common
cimport elementwise.jobs as elementwise
cimport logits.jobs as logits
cimport tables.jobs as tables


cdef extern from "elementwise/rules.h" namespace "tmx":
    const int RULE_COUNT "tmx::Rules::COUNT"
    const char** RULE_NAMES "tmx::Rules::NAMES"


cdef extern from "elementwise/formulas.h" namespace "tmx":
    const int FORMULA_COUNT "tmx::Formulas::COUNT"
    const char** FORMULA_NAMES "tmx::Formulas::NAMES"


cdef extern from "base/philox.h" namespace "tmx":
    const uint64_t stream_step "tmx::STREAM_STEP"
    const int gamma_stream "tmx::GAMMA"
    const int uniform_stream "tmx::UNIFORM"
    const int truncated_stream "tmx::TRUNCATED_NORMAL"


cdef extern from "weights/counts_rule.h" namespace "tmx":
    const int max_counted_log2 "tmx::MAX_COUNTED_LOG2"


cdef extern from "weights/alias_rule.h" namespace "tmx":
    const int share_bits "tmx::SHARE_BITS"
    const double sum_tolerance "tmx::SUM_TOLERANCE"


cdef extern from "tables/strings.h" namespace "tmx":
    const uint64_t impostor "tmx::IMPOSTOR"


ALL_GOOD = common.ALL_GOOD
DTYPE_CODES = {
    "float16": common.F16, "bfloat16": common.BF16, "float32": common.F32, "float64": common.F64,
    "int8": common.I8, "int16": common.I16, "int32": common.I32, "int64": common.I64,
    "uint8": common.U8, "uint16": common.U16, "uint32": common.U32, "uint64": common.U64,
}

# The numbers by which the kernels know the elementwise samplers and formulas.
RULES = {RULE_NAMES[i].decode(): i for i in range(RULE_COUNT)}
RULES |= {  # These have kernels of their own, by the same names.
    "poisson": elementwise.POISSON_KERNEL, "binomial": elementwise.BINOMIAL_KERNEL,
    "bernoulli": elementwise.BERNOULLI_KERNEL, "integers": elementwise.INTEGERS_KERNEL,
}
FORMULAS = {FORMULA_NAMES[i].decode(): i for i in range(FORMULA_COUNT)}
FROM_LOGITS, NEGATIVE = elementwise.FROM_LOGITS, elementwise.NEGATIVE
SKIPS_FIRST = elementwise.SKIPS_FIRST
# Added to the second word of a key, this gives the gamma sampler the Dirichlet's random numbers.
GAMMA_TO_DIRICHLET = <int64_t>((<int>common.DIRICHLET - gamma_stream) * stream_step)
UNIFORM_TO_TRUNCATED = <int64_t>((truncated_stream - uniform_stream) * stream_step)
MAX_TRIALS, MAX_COUNTED_LOG2 = int(elementwise.MAX_TRIALS), max_counted_log2

SHARE_BITS, SUM_TOLERANCE = share_bits, sum_tolerance
SETTING_PLACES = {
    "temperature": logits.TEMPERATURE, "top_k": logits.TOP_K, "top_p": logits.TOP_P,
    "min_p": logits.MIN_P,
}
PENALTY_PLACES = {
    "repetition": logits.BY_REPETITION, "frequency": logits.BY_FREQUENCY,
    "presence": logits.BY_PRESENCE,
}
WORD_BITS, PADDING, LISTED_LOG2 = logits.WORD_BITS, logits.PADDING, logits.LISTED_LOG2

# The places of a summary's numbers.
cdef logits.Summary summary
SUMMARY_SIZE = sizeof(summary) // sizeof(double)
VARIANCE = &summary.variance - &summary.largest

BUCKET_WORDS, SLOTS, PAYLOAD_BYTES = sizeof(tables.Bucket) // 8, tables.SLOTS, sizeof(uint64_t)
REMOVED, HEADER_TAGS, IMPOSTOR = tables.REMOVED, tables.HEADER_TAGS, impostor
MOST_NUMBERED, MOST_USES = tables.MOST_NUMBERED, tables.MOST_USES
BUILD, REHASH, INSERT, REMOVE = tables.BUILD, tables.REHASH, tables.INSERT, tables.REMOVE

# The places of the header's words.
cdef tables.Header header
SEED, SIZE = &header.seed - &header.layout, &header.size - &header.layout
CROWDED, PRESENT = &header.crowded - &header.layout, &header.present[0] - &header.layout
