"""`penalize_`, `SamplingProcessor` and keys from seeds."""

import collections
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import torchmx
from tests.support import FLOATS, assert_same, layouts_of
from torchmx import SamplingProcessor, penalize_, random, sample_categorical


def penalized_singly(row, tokens, repetition, frequency, presence):
    row = row.clone()
    for token, count in collections.Counter(x for x in tokens if x >= 0).items():
        x = row[token].to(torch.promote_types(row.dtype, torch.float32))
        r, f, p = (torch.tensor(y, dtype=x.dtype) for y in (repetition, frequency, presence))
        row[token] = (x * r if x < 0 else x / r) - f * count - p
    return row


@pytest.mark.parametrize("frequency", [0, 0.1])  # At 0 the CPU kernel does not count.
@given(width=st.integers(1, 300), length=st.integers(0, 40), dtype=st.sampled_from(FLOATS))
def test_penalties_equal_a_loop_over_a_counter(device, frequency, width, length, dtype):
    torch.manual_seed(width)
    logits, history = torch.randn(3, width).to(dtype), torch.randint(-3, width, (3, length))
    logits[:, 1::4] = -math.inf
    repetition = torch.tensor([1.3, 1, 0.6], dtype=torch.float64)
    rows = zip(logits, history.tolist(), repetition.tolist(), strict=True)
    expected = torch.stack([penalized_singly(*row, frequency, -0.3) for row in rows])
    for variant in list(layouts_of(logits.to(device))):
        penalties = {"repetition": repetition, "frequency": frequency, "presence": -0.3}
        assert penalize_(variant, history.to(device, torch.int16), **penalties) is variant
        assert_same(variant, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"history": [[0, 1], [2, 5]]}, ValueError, r"under 5, .* history\[1, 1\] is 5"),
        ({"history": [0, 1]}, ValueError, r"history has shape \(2,\)"),
        ({"history": [[0.0], [1.0]]}, TypeError, "history must hold integers"),
        ({"repetition": 0}, ValueError, "repetition must be positive"),
        ({"repetition": [1, -2.0]}, ValueError, r"repetition\[1\] is -2"),
        ({"frequency": [0, math.nan]}, ValueError, r"frequency\[1\] is nan"),
        ({"presence": [0.0] * 3}, ValueError, r"presence has shape \(3,\)"),
    ],
)
def test_bad_penalties_are_named_and_change_nothing(arguments, error, message, device):
    logits, arguments = (
        torch.ones(2, 5, device=device),
        {"history": [[0], [1]], "presence": 1, **arguments},
    )
    tensors = {k: torch.tensor(x, device=device) for k, x in arguments.items() if type(x) is list}
    with pytest.raises(error, match=f"penalize_: .*{message}"):
        penalize_(logits, **arguments | tensors)
    assert (logits == 1).all()


def test_unchecked_a_bad_row_is_marked_alone(device):
    history = torch.tensor([[1, -1], [1, 3]], device=device)
    logits = penalize_(torch.ones(2, 3, device=device), history, presence=1, check=False)
    assert_same(logits, torch.tensor([[1, 0, 1], [math.nan, math.nan, 1]]))


# From twice as many tokens as categories, the CPU kernel visits each category once.
@pytest.mark.parametrize("length", [9, 10, 1500])
@pytest.mark.parametrize("frequency", [0.0, 0.1])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_penalties_stored_by_the_kernel_are_those_that_torch_scatters(dtype, frequency, length):
    logits, history = torch.randn(700, 5).to(dtype), torch.randint(-2, 4, (700, length))
    history[1], history[2, -1] = -1, 5
    options = {"repetition": 1.3, "frequency": frequency, "presence": 0.2, "check": False}
    with torch.device("cpu"):  # Under a mode, the call goes through the dispatcher.
        expected = penalize_(logits.clone(), history, **options)
    assert_same(penalize_(logits, history, **options), expected)


def test_a_bad_token_late_in_a_long_history_changes_nothing():
    logits, history = torch.ones(9, 50), torch.randint(50, (9, 3000))
    history[7, 2999], history[8, 0] = 50, 51
    with pytest.raises(ValueError, match=r"history\[7, 2999\] is 50"):
        penalize_(logits, history, presence=1)
    assert (logits == 1).all()


def test_a_penalty_may_be_a_view_of_the_logits():
    logits = torch.full((3, 2), 4.0)
    penalize_(logits, torch.zeros(3, 1).long(), repetition=logits[0, 0])
    assert logits.tolist() == [[1, 4]] * 3


def test_penalties_change_only_what_torch_would_let_them():
    history = torch.zeros(3, 1).long()
    with pytest.raises(RuntimeError, match="single memory location"):
        penalize_(torch.ones(2).expand(3, 2), history, presence=1)
    with torch.inference_mode():
        logits = penalize_(torch.ones(3, 2), history, presence=1)
    assert logits.tolist() == [[0, 1]] * 3
    with pytest.raises(RuntimeError, match="inference tensor"):
        penalize_(logits, history, presence=1)


def test_penalties_never_lose_a_gradient_in_silence():
    logits, history = torch.ones(3, requires_grad=True) * 2, torch.tensor([1])
    with pytest.raises(ValueError, match="has no gradient"):
        penalize_(logits, history, presence=1)
    squares = logits.square()
    with torch.no_grad():
        assert penalize_(logits, history, presence=1).tolist() == [2, 1, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.sum().backward()


def decode(processor, logits, prompt_length):
    ids = torch.zeros(logits.shape[1], prompt_length, dtype=torch.int64)
    for step in logits:
        scores = processor(ids, step)
        assert scores.dtype is step.dtype and (scores.isfinite().sum(-1) == 1).all()
        ids = torch.cat([ids, scores.argmax(-1, keepdim=True)], -1)
    return ids[:, prompt_length:], scores.amax(-1)


def test_a_requests_tokens_depend_on_its_key_alone():
    logits, keys = torch.randn(6, 3, 100), random.keys([11, 12, 13])
    processor = SamplingProcessor(keys, top_p=0.9)
    tokens, last = decode(processor, logits, 4)
    for i, step in enumerate(logits):
        expected = sample_categorical(step, (), True, top_p=0.9, key=random.fold_in(keys, i))
        assert_same(tokens[:, i], expected[0])
    assert_same(last, expected[1])
    alone = SamplingProcessor(random.key(12), top_p=0.9)
    assert_same(decode(alone, logits[:, 1:2], 9)[0], tokens[1:2])
    with pytest.raises(ValueError, match=r"has 4 tokens, but had 9 .* reset\(\)"):
        decode(processor, logits, 4)
    processor.reset()
    assert_same(decode(processor, logits, 0)[0], tokens)


def test_a_processor_follows_a_refilled_bitmask_and_survives_a_refused_call():
    bitmask, ids = torch.zeros(1, 1, dtype=torch.int32), torch.zeros(1, 2, dtype=torch.int64)
    processor = SamplingProcessor(bitmask=bitmask)
    with pytest.raises(ValueError, match="allows no category"):
        processor(ids, torch.zeros(1, 9))
    bitmask.fill_(16)
    assert processor(ids, torch.zeros(1, 9)).argmax() == 4
    with pytest.raises(ValueError, match="SamplingProcessor: top_p must be"):
        SamplingProcessor(top_p=2)


def test_a_processor_can_draw_by_a_race_and_mark_a_bad_row(device):
    keys, scores = random.keys([1, 2, 3], device), torch.randn(3, 300, device=device)
    scores[1] = -torch.inf
    ids, options = torch.zeros(3, 2), {"replacement": False, "check": False, "top_p": 0.9}
    result = SamplingProcessor(keys, **options)(ids, scores)
    tokens, log_probs = sample_categorical(scores, (), True, key=random.fold_in(keys, 0), **options)
    assert tokens[1] == -1
    assert_same(tuple(result.max(-1)), (log_probs, tokens.clamp(min=0)))
    with pytest.raises(ValueError, match=r"2 keys for 3 rows.*num_return_sequences"):
        SamplingProcessor(keys[:2])(ids, scores)


def after_two_tokens(**options):
    """A processor, and the input_ids that continue its three rows."""
    processor, ids = SamplingProcessor(random.key(3), **options), torch.arange(6).view(3, 2)
    for _ in range(2):
        ids = torch.cat([ids, processor(ids, torch.zeros(3, 999)).argmax(-1, keepdim=True)], -1)
    return processor, ids


def changed(ids, *changes):
    ids = ids.clone()
    for row, place, token in changes:
        ids[row, place] = token
    return ids


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids: ids[[0, 2, 1]], "row 1 of"),
        (lambda ids: ids[[0, 1, 1]], "row 2 of"),
        (lambda ids: ids[:2], "must keep its rows"),
        (lambda ids: ids[:, :-1], "must grow by one"),
        (lambda ids: changed(ids, (2, 0, 1000)), "row 2 of"),
        (lambda ids: changed(ids, (slice(None), -1, 1000)), "row 0 of"),
        (lambda ids: changed(ids, (1, -1, 1000), (2, -1, 1001)), "row 1 of"),
    ],
    ids=["reordered", "copied", "fewer", "again", "other prompt", "all forced", "two paddings"],
)
def test_a_call_that_does_not_continue_the_last_is_refused(change, message, check):
    processor, ids = after_two_tokens(check=check)
    other, scores = change(ids), torch.zeros(3, 999)
    with pytest.raises(ValueError, match=rf"SamplingProcessor: .*{message}.*reset\(\)"):
        processor(other, scores[: len(other)])
    assert_same(processor(ids, scores), after_two_tokens()[0](ids, scores))


def test_finished_rows_may_be_padded_with_one_token():
    (processor, ids), scores = after_two_tokens(), torch.zeros(3, 999)
    expected = after_two_tokens()[0](ids, scores)
    ids = changed(ids, (1, -1, 1000))
    assert_same(processor(ids, scores), expected)
    ids = torch.cat([ids, expected.argmax(-1, keepdim=True)], -1)
    with pytest.raises(ValueError, match="row 1 of"):
        processor(changed(ids, (1, -1, 1001)), scores)
    processor(changed(ids, (1, -1, 1000), (2, -1, 1000)), scores)


def test_a_buffer_that_is_reordered_in_place_is_refused():
    processor, ids = SamplingProcessor(), torch.arange(6).view(2, 3)
    ids[:, 2] = processor(ids[:, :2], torch.zeros(2, 9)).argmax(-1)
    ids[:, :2] = ids[:, :2].flip(0)
    with pytest.raises(ValueError, match="row 0 of"):
        processor(ids, torch.zeros(2, 9))


def test_where_rows_cannot_be_read_those_that_break_off_are_marked_for_good():
    class Unreadable(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*arguments, **keywords or {})

    processor, ids = after_two_tokens(check=False)
    ids = ids[[0, 2, 1]]
    for _ in range(2):
        with Unreadable():
            best = processor(ids, torch.zeros(3, 999)).max(-1)
        assert best.values.isnan().tolist() == [False, True, True] and not best.indices[1:].any()
        ids = torch.cat([ids, best.indices[:, None]], -1)


def test_a_pickled_processor_goes_on_and_so_does_one_of_release_0_2():
    (processor, ids), scores = after_two_tokens(), torch.zeros(3, 999)
    new, old = (pickle.loads(pickle.dumps(processor)) for _ in range(2))
    del old._last
    assert_same([new(ids, scores), old(ids, scores)], [processor(ids, scores)] * 2)


def test_keys_are_those_of_each_seed():
    seeds = [[0, 7], [2**63 + 5, 2**64 - 1]]
    expected = torch.stack([random.key(x) for row in seeds for x in row]).view(2, 2, 2)
    for given_seeds in (seeds, np.array(seeds, np.uint64), torch.tensor(seeds, dtype=torch.uint64)):
        assert_same(random.keys(given_seeds), expected)
    assert_same(random.keys(-1), expected[1, 1])
    for wrong in ([0.5], torch.ones(2), [True]):
        with pytest.raises(TypeError, match=r"keys: .*integer"):
            random.keys(wrong)


def test_an_unsigned_key_counts_as_the_signed_one(device):
    def draws(key):
        weights = torch.ones(2, 50, device=device)
        return [
            *(random.split(key), random.fold_in(key, 3), sample_categorical(weights, 9, key=key)),
            *(torchmx.sample_poisson(weights, key=key), torchmx.sample_uniform(0, 1, 3, key=key)),
            *(
                torchmx.multinomial(weights, 9, key=key),
                torchmx.AliasSampler(weights[0])(9, key=key),
            ),
        ]

    keys = random.split(random.key(-5, device))
    assert_same(draws(keys.view(torch.uint64)), draws(keys))
