"""Text generation with distilgpt2, in which each prompt draws from a key of its own.

It shows that a prompt's text does not depend on the rest of its batch, checks the filters against
those of transformers on the model's logits, and times the sampling step of both.
Needs `pip install transformers tqdm`, and downloads the model (350 MB) once.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import torchmx

# By request id.
PROMPTS = {
    101: "The lighthouse keeper opened the door and",
    102: "In 1905, a clerk in Bern",
    103: "To bake good bread, you need",
    104: "The match was decided when",
}
SETTINGS: dict[str, dict[str, Any]] = {
    "temperature": {"temperature": 0.8},
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "all four": {"temperature": 0.8, "top_k": 200, "top_p": 0.95, "min_p": 0.01},
}


def generate(
    model: Any, tokenizer: Any, requests: list[int], seed: int, steps: int
) -> tuple[dict[int, str], Tensor]:
    """Return each request's text, and all the logits that were drawn from."""
    batch = tokenizer([PROMPTS[i] for i in requests], return_tensors="pt", padding=True)
    tokens, mask = batch.input_ids, batch.attention_mask
    keys = torchmx.random.fold_in(torchmx.random.key(seed), torch.tensor(requests))
    logits = []
    for step in tqdm(range(steps), f"Batch of {len(requests)}", leave=False):
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        output = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=1)
        logits.append(output.logits[:, -1])
        step_keys = torchmx.random.fold_in(keys, step)
        drawn = torchmx.sample_categorical(logits[-1], 1, key=step_keys, **SETTINGS["all four"])
        tokens, mask = torch.cat([tokens, drawn], -1), torch.cat([mask, torch.ones_like(drawn)], -1)
    texts = tokenizer.batch_decode(tokens[:, -steps:])
    return dict(zip(requests, texts, strict=True)), torch.cat(logits)


def their_filters(settings: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    kinds = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    chain: Any = transformers.LogitsProcessorList(kinds[name](x) for name, x in settings.items())
    return lambda logits: chain(None, logits)


def our_probabilities(logits: Tensor, settings: dict[str, Any]) -> Tensor:
    """The gradient of a log-probability is (one-hot - probabilities) / temperature."""
    with torch.enable_grad():
        logits = logits.double().requires_grad_()
        samples, log_probs = torchmx.sample_categorical(logits, 1, True, **settings)
        (gradient,) = torch.autograd.grad(log_probs.sum(), logits)
    probabilities: Tensor = -gradient * settings.get("temperature", 1)
    return probabilities.scatter(-1, samples, log_probs.detach().exp())


def compare(logits: Tensor, settings: dict[str, Any]) -> str:
    """A line of the table: agreement in float64, that of drawn log-probabilities, and times."""
    filters = their_filters(settings)
    ours, theirs = our_probabilities(logits, settings), filters(logits.double()).softmax(-1)
    samples, log_probs = torchmx.sample_categorical(logits, 1000, True, **settings)
    error = (log_probs - ours.gather(-1, samples).log()).abs().max()
    # Among equal logits at top-p's edge, transformers keeps whichever its sort happens to put last.
    ours, theirs = ours.sort().values, theirs.sort().values
    same = (ours > 0).sum(-1) == (theirs > 0).sum(-1)
    distance = (ours - theirs).abs().sum(-1).max() / 2
    batch = logits[:32]
    fast, slow = (
        1e3 * statistics.median(timeit.repeat(step, number=1, repeat=9))
        for step in (
            lambda: torchmx.sample_categorical(batch, **settings),
            lambda: torch.multinomial(filters(batch).softmax(-1), 1),
        )
    )
    agreement = f"{same.sum():>7}/{len(same):<4}{distance:>11.0e}{error:>16.0e}"
    return f"{agreement}{fast:>9.2f}{slow:>14.1f}{slow / fast:>7.0f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        arguments.model, padding_side="left"
    )
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)

    texts, logits = generate(model, tokenizer, list(PROMPTS), arguments.seed, arguments.steps)
    for request, text in texts.items():
        print(f"{request}: {PROMPTS[request] + text!r}")
    # The model's own rounding varies with the batch, which can now and then move a token.
    for requests in ([103], [104, 103]):
        again, _ = generate(model, tokenizer, requests, arguments.seed, arguments.steps)
        print(
            f"103 in the batch {requests}: {'same' if again[103] == texts[103] else 'other'} text"
        )

    print(f"\nBeside transformers. Times are ms for {len(logits[:32])} rows on one thread.")
    print(f"{'same kept':>24}{'distance':>11}{'log-prob error':>16}  torchmx  transformers")
    for name, settings in SETTINGS.items():
        print(f"{name:12}{compare(logits, settings)}")


if __name__ == "__main__":
    main()
