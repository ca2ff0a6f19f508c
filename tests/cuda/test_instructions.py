"""The interpreter against NVIDIA's "Parallel Thread Execution ISA", on PTX written by hand."""

import itertools
import math
import re
import struct

import numpy as np
import pytest

from tests.cuda.ptx.execute import execute, link
from tests.cuda.ptx.parse import Module, PtxError

pytestmark = pytest.mark.ptx

# Each thread has a row of four words: the result, and the inputs a, b and c.
KERNEL = """
.visible .entry test(.param .u64 rows)
{{
  .reg .b64 %row, d, a, b, c, t;
  .reg .pred p;
  .shared .align 8 .b8 tile[64];
  ld.param.u64 %row, [rows];
  mad.lo.u32 t, %ctaid.x, %ntid.x, %tid.x;
  mad.lo.u64 %row, t, 32, %row;
  ld.global.v4.u64 {{d, a, b, c}}, [%row];
  {body};
  st.global.u64 [%row], d;
  ret;
}}
"""


def run(body, inputs=(), threads=32):
    blocks = max(1, math.ceil(len(inputs) / threads))
    rows = np.zeros(blocks * threads * 4 + 4, np.uint64)
    rows = rows[-rows.ctypes.data % 32 // 8 :][: blocks * threads * 4].reshape(-1, 4)
    rows[:, 1:] = 1
    for row, values in zip(rows, inputs, strict=False):
        row[1 : 1 + len(values)] = [value % 2**64 for value in values]
    program, start = link(Module(KERNEL.format(body=body), "test.ptx"), "test"), rows.ctypes.data
    execute(program, [struct.pack("Q", start)], blocks, threads, [(start, start + rows.nbytes)])
    return rows[: len(inputs) or threads, 0].tolist()


def toward_zero(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


# By opcode, the result from Python's integers, before it is cut to the type's width.
INTEGER_RULES = {
    "add": lambda bits, a, b: a + b,
    "sub": lambda bits, a, b: a - b,
    "neg": lambda bits, a: -a,
    "mul.lo": lambda bits, a, b: a * b,
    "mul.hi": lambda bits, a, b: a * b >> bits,
    "mad.lo": lambda bits, a, b, c: a * b + c,
    "mad.hi": lambda bits, a, b, c: (a * b >> bits) + c,
    "div": lambda bits, a, b: toward_zero(a, b),
    "rem": lambda bits, a, b: a - toward_zero(a, b) * b,
    "min": lambda bits, a, b: min(a, b),
    "max": lambda bits, a, b: max(a, b),
    "shr": lambda bits, a, b: a >> min(b % 2**32, bits),
    "setp.lt": lambda bits, a, b: a < b,
    "setp.ge": lambda bits, a, b: a >= b,
}


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic_at_the_ends_of_its_range(kind):
    bits = int(kind[1:])
    low = -(2 ** (bits - 1)) if kind[0] == "s" else 0
    values = [low + 1, 3, bits, low + 2**bits - 1, low + 2 ** (bits - 1) - 7, low or 1]
    for opcode, rule in INTEGER_RULES.items():
        names = "abc"[: rule.__code__.co_argcount - 1]
        inputs = list(itertools.product(values, repeat=len(names)))
        found = run(f"{opcode}.{kind} d, {', '.join(names)}", inputs)
        assert [x % 2**bits for x in found] == [rule(bits, *x) % 2**bits for x in inputs], opcode


def f32(value):
    return int(np.float32(value).view(np.uint32))


def f64(value):
    return int(np.float64(value).view(np.uint64))


@pytest.mark.parametrize(
    ("body", "inputs", "result"),
    [
        ("mul.wide.s32 d, a, b", (-3, 2**31 - 1), -3 * (2**31 - 1)),
        ("shl.b32 d, a, b", (1, 32), 0),
        ("clz.b64 d, a", (0,), 64),
        ("popc.b32 d, a", (0x80000007,), 4),
        ("brev.b32 d, a", (0x80000006,), 0x60000001),
        ("bfind.shiftamt.u32 d, a", (0x00100001,), 11),
        ("bfind.shiftamt.u32 d, a", (0,), 0xFFFFFFFF),
        ("bfi.b32 d, a, b, 8, 4", (0xFF, 0x1002), 0x1F02),
        ("bfe.u32 d, a, 8, 12", (0x12345678,), 0x456),
        ("bfe.u64 d, a, 60, 12", (0xA << 60,), 0xA),
        ("prmt.b32 d, a, b, c", (0x03028100, 0x07060504, 0x9741), 0xFF070481),
        ("shf.l.wrap.b32 d, a, b, c", (0xF0000000, 1, 36), 0x1F),
        ("shf.r.wrap.b32 d, a, b, c", (0xF0, 0x21, 36), 0x1000000F),
        ("cvt.s64.s8 d, a", (0x180,), -128),
        ("mov.b64 {t, d}, a", (5 << 32 | 6,), 5),
        ("mov.b64 d, {a, b}", (6, 5), 5 << 32 | 6),
        ("add.cc.u32 t, a, b; addc.u32 d, c, 0", (2**32 - 1, 1, 7), 8),
        ("sub.cc.u64 t, a, b; subc.u64 d, c, 0", (1, 2, 7), 6),
        ("sub.cc.u64 t, a, b; subc.u64 d, c, 0", (2, 2, 7), 7),
        # One rounding keeps the 2^-24 that a product rounded by itself would lose.
        ("fma.rn.f32 d, a, a, b", (f32(1 + 2**-12), f32(-1 - 2**-11)), f32(2**-24)),
        ("mul.rn.f32 t, a, a; add.rn.f32 d, t, b", (f32(1 + 2**-12), f32(-1 - 2**-11)), 0),
        ("mul.rn.f32 d, a, b", (f32(2**-140), f32(0.5)), f32(2**-141)),
        ("mul.rn.f32 d, a, b", (f32(math.inf), 0), 0x7FFFFFFF),
        ("min.f32 d, a, b", (f32(math.nan), f32(2)), f32(2)),
        ("max.NaN.f32 d, a, b", (f32(2), f32(math.nan)), 0x7FFFFFFF),
        ("max.NaN.f32 d, a, b", (f32(-3), f32(2)), f32(2)),
        ("max.f64 d, a, b", (f64(-0.0), f64(0.0)), f64(0.0)),
        ("setp.ne.f32 d, a, a", (f32(math.nan),), 0),
        ("setp.num.f32 d, a, b", (f32(1), f32(math.nan)), 0),
        ("setp.nan.f64 d, a, b", (f64(1), f64(math.nan)), 1),
        ("setp.geu.f64 d, a, b", (f64(math.nan), f64(1)), 1),
        ("cvt.rzi.s32.f32 d, a", (f32(-3e9),), -(2**31)),
        ("cvt.rzi.u32.f32 d, a", (f32(-1),), 0),
        ("cvt.rzi.s32.f32 d, a", (f32(math.nan),), 0),
        ("cvt.rn.f32.u64 d, a", (2**24 + 1,), f32(2**24)),
        ("cvt.rmi.f64.f64 d, a", (f64(-0.5),), f64(-1)),
        ("ld.global.s8 d, [%row+9]", (0x8000,), -128),
        ("atom.global.cas.b64 t, [%row+8], b, c; ld.global.u64 d, [%row+8]", (4, 4, 9), 9),
        ("atom.global.cas.b64 t, [%row+8], b, c; ld.global.u64 d, [%row+8]", (4, 5, 9), 4),
    ],
)
def test_an_instruction(body, inputs, result):
    assert run(body, [inputs]) == [result % 2**64]


def test_lanes_that_leave_a_loop_at_different_times_meet_again_for_a_shuffle():
    body = """
      mov.u32 a, 0;
    again:
      setp.eq.u32 p, a, 3;
      @p bra rare;
    back:
      add.u32 a, a, 1;
      setp.le.u32 p, a, %tid.x;
      @p bra again;
      xor.b32 b, %tid.x, 31;
      shfl.sync.idx.b32 d|p, a, b, 31, -1;
      bra.uni end;
    rare:
      bra.uni back;
    end:
      add.u32 d, d, 100"""
    assert run(body) == [132 - lane for lane in range(32)]


def test_a_vote_is_among_the_lanes_of_one_warp():
    body = "setp.eq.u32 p, %tid.x, 40; vote.sync.any.pred p, p, -1; selp.u32 d, 1, 0, p"
    assert run(body, threads=96) == [0] * 32 + [1] * 32 + [0] * 32


def test_a_ballot_and_a_match_give_sets_of_lanes():
    assert run("setp.lt.u32 p, %tid.x, 5; vote.sync.ballot.b32 d, p, -1") == [0b11111] * 32
    body = "cvt.u64.u32 a, %tid.x; shl.b64 a, a, 63; match.any.sync.b64 d, a, -1"
    assert run(body) == [0x55555555, 0xAAAAAAAA] * 16


def test_shared_atomics_of_two_warps_all_count():
    body = """
      setp.eq.u32 p, %tid.x, 0;
      @p st.shared.u32 [tile], 0;
      bar.sync 0;
      atom.shared.add.u32 t, [tile], %tid.x;
      bar.sync 0;
      ld.shared.u32 d, [tile]"""
    assert run(body, threads=64) == [sum(range(64))] * 64


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "tex.1d.f32 d, a",
            "`tex.1d.f32 d, a` at test.ptx:11: the runner does not know tex.1d.f32",
        ),
        ("add.sat.s32 d, a, b", "does not know add.sat.s32"),
        ("add.s32 d, a", "does not know add.s32 with 2 operands"),
        ("mov.u32 d, %clock", "does not know the operand %clock"),
        ("mul.f32 d, a, b", "ptxas may fuse it"),
        ("div.u32 d, a, 0", "division by zero"),
        ("ld.global.u64 d, [%row+4]", "misaligned"),
        ("st.global.u64 [%row+32], a", "outside the job's tensors"),
        ("ld.shared.u64 d, [tile+64]", "outside shared memory"),
        ("st.shared.u64 [tile], a", "races with another"),
        ("setp.lt.u32 p, %tid.x, 5; @p bar.sync 0", "only some lanes"),
        ("setp.lt.u32 p, %tid.x, 32; @p bar.sync 0", "only some warps"),
        ("setp.lt.u32 p, %tid.x, 5; @p shfl.sync.idx.b32 d|p, a, 0, 31, -1", "came to a shuffle"),
    ],
)
def test_what_the_runner_does_not_know_or_a_kernel_must_not_do_is_an_error(body, message):
    with pytest.raises(PtxError, match=re.escape(message)):
        run(body, threads=64)
