"""The examples, and the filters beside transformers' own. They download distilgpt2."""

import re
import runpy

import pytest
import torch

import torchmx
from tests.support import ROOT, assert_same, run_python

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs" / "examples"
STEPS = 6


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def example(transformers):
    """The tokenizer, and the example's `generate` as a function of the seeds."""
    names = runpy.run_path(EXAMPLES / "generate.py")
    model, tokenizer, grammar = names["load"]("distilbert/distilgpt2", STEPS)

    def generate(seeds, hook=lambda *_: None):
        with model.lm_head.register_forward_hook(hook):
            return names["generate"](model, tokenizer, seeds, grammar, output_logits=True)

    return tokenizer, generate


@pytest.fixture(scope="module")
def batch(example):
    return example[1]([101, 102, 103, 104])


def test_the_text_follows_the_grammar(example, batch):
    texts = example[0].batch_decode(batch.sequences[:, -STEPS:])
    assert all(re.fullmatch(r"( [a-z]+){5}\.", text) for text in texts)
    assert len(set(texts)) == 4


@pytest.mark.parametrize("row", range(4))
def test_given_the_same_logits_a_request_gets_the_same_tokens_alone(row, example, batch):
    recorded = iter(batch.logits)
    alone = example[1]([101 + row], lambda *_: next(recorded)[None, None, row].clone())
    assert alone.sequences[0, -STEPS:].tolist() == batch.sequences[row, -STEPS:].tolist()


@pytest.mark.parametrize(
    "filters",
    [{"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 200, "top_p": 0.8, "min_p": 0.01}],
)
def test_the_filters_equal_transformers_on_real_logits(filters, batch, transformers):
    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = torch.cat(batch.logits)
    theirs = logits.double() / 0.8
    for name, value in filters.items():
        theirs = warpers[name](value)(None, theirs)
    ours = torchmx.categorical_log_softmax(logits, temperature=0.8, **filters)
    # Among equal logits at top-p's edge, transformers keeps whichever its sort puts last.
    expected = theirs.log_softmax(-1).float().sort().values
    torch.testing.assert_close(ours.sort().values, expected)


def test_the_repetition_penalty_equals_transformers(batch, transformers):
    logits = batch.logits[-1] - batch.logits[-1].gather(-1, batch.sequences).median()
    theirs = transformers.RepetitionPenaltyLogitsProcessor(1.3)(batch.sequences, logits)
    assert_same(torchmx.penalize_(logits.clone(), batch.sequences, repetition=1.3), theirs)


def test_the_logits_that_generate_returns_are_not_penalized(example):
    seen = []
    output = example[1]([101], lambda _, __, logits: seen.append(logits[:, -1].clone()))
    assert_same(list(output.logits), seen)


@pytest.fixture(scope="module")
def model(transformers):
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


PROMPTS = torch.tensor([[464, 3290, 318, 464, 3290], [40, 588, 284, 40, 588]])


def run(model, processor=None, prompts=PROMPTS, **options):
    processor = processor or torchmx.SamplingProcessor(torchmx.random.key(1))
    options = {"do_sample": False, "max_new_tokens": STEPS, "pad_token_id": 50256, **options}
    mask = torch.ones_like(prompts)
    return model.generate(prompts, attention_mask=mask, logits_processor=[processor], **options)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"num_beams": 4, "repetition_penalty": 1.5}], ids=str
)
def test_beam_search_is_refused_at_its_second_token(model, rows, do_sample, options):
    with pytest.raises(ValueError, match=r"SamplingProcessor: row .*Beam search"):
        run(model, None, PROMPTS[:rows], do_sample=do_sample, max_new_tokens=2, **options)


def test_assisted_decoding_is_refused(model):
    for options in ({"assistant_model": model}, {"prompt_lookup_num_tokens": 3}):
        with pytest.raises(ValueError, match=r"SamplingProcessor: .*assisted decoding"):
            run(model, None, PROMPTS[:1], **options)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_used_processor_takes_its_own_output_and_no_other_prompt(model, steps):
    processor = torchmx.SamplingProcessor(torchmx.random.key(1))
    start = run(model, processor, max_new_tokens=steps)
    other = start.clone()
    other[1, 5] += 1
    with pytest.raises(ValueError, match=r"row 1 of input_ids .*reset\(\)"):
        run(model, processor, other)
    assert_same(run(model, processor, start, max_new_tokens=STEPS - steps), run(model))


def test_rows_that_finish_are_padded_and_the_others_go_on(model):
    expected = run(model)
    found = run(model, eos_token_id=int(expected[0, 5]))
    expected[0, 6:] = 50256
    assert_same(found, expected)


def test_sampling_several_sequences_gives_the_greedy_tokens(model):
    found = run(model, do_sample=True, num_return_sequences=3, temperature=50.0)
    assert_same(found, run(model, None, PROMPTS.repeat_interleave(3, 0)))


def test_the_generating_example_runs(transformers):
    output = run_python(EXAMPLES / "generate.py", "--steps", 3)
    assert len(re.findall(r"^10\d: .* [a-z]+\.$", output, re.MULTILINE)) == 4


def test_grpo_raises_the_reward_from_ratios_of_one_in_less_memory(transformers):
    output = run_python(EXAMPLES / "grpo.py", "--rounds", 6)
    rewards, errors, peaks = (
        [float(x) for x in re.findall(pattern, output)]
        for pattern in (r"reward ([\d.]+)", r"within (\S+) of 1", r"at most +(\d+) MB")
    )
    assert rewards[-1] > rewards[0] + 0.25
    assert max(errors) < 1e-3  # The model rounds differently with its cache and without.
    assert peaks[0] < peaks[1] / 3
