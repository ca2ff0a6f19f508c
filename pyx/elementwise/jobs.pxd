"""The jobs of the elementwise kernels."""
from libc.stdint cimport int64_t

from base.common cimport Input, Keys, Samples, Strided


cdef extern from "elementwise/poisson_rule.h" namespace "tmx" nogil:
    cppclass PoissonJob:
        Strided rates
        Keys keys
        Samples out
        int64_t draws

    bint is_valid_rate(double rate)


cdef extern from "elementwise/binomial_rule.h" namespace "tmx" nogil:
    const double MAX_TRIALS

    bint is_valid_binomial(double trials, double p)
    int64_t largest_binomial(const Input& trials, const Samples& out)
    double trials_at(const Input& trials, int64_t element)


cdef extern from "elementwise/bernoulli_rule.h" namespace "tmx" nogil:
    enum:
        DROPOUT_P
        DROPOUT_VALUES
        DROPOUT_SCALE

    bint is_probability(double p)


cdef extern from "elementwise/rules.h" namespace "tmx" nogil:
    enum:
        MAX_PARAMETERS
        MAX_NUMBERS
        POISSON_KERNEL
        BINOMIAL_KERNEL
        BERNOULLI_KERNEL
        INTEGERS_KERNEL

    cppclass ElementwiseJob:
        Input inputs[MAX_PARAMETERS]
        Keys keys
        Samples out
        int rule
        int64_t categories

    int stream_of_rule(int rule)
    bint gives_counts(int rule)
    bint are_coarse(int rule, const double* values)
    bint are_valid(int rule, const double* values)


cdef extern from "elementwise/formula.h" namespace "tmx" nogil:
    enum:
        MAX_INPUTS
        MAX_OUTPUTS
        FROM_LOGITS
        NEGATIVE
        SKIPS_FIRST

    cppclass FormulaJob:
        Input inputs[MAX_INPUTS]
        void* outputs[MAX_OUTPUTS]
        int64_t count
        int formula, options, dtype
