"""The decoding guide's figures for speculation. It downloads gpt2 and distilgpt2 (900 MB) once."""

import runpy

import torch
import transformers

import torchmx
from tests.logits.test_speculation import SETTINGS, guide
from tests.support import ROOT
from torchmx import random

TARGET, DRAFT = "openai-community/gpt2", "distilbert/distilgpt2"
TOKENS, LOOKAHEAD, KEYS = 128, 4, 16


class Cached:
    """A model with a key-value cache, which drops the entries of rejected guesses."""

    def __init__(self, model):
        self.model, self.cache, self.tokens, self.calls = model, transformers.DynamicCache(), [], 0

    def __call__(self, tokens, n):
        pairs = list(zip(self.tokens, tokens[:-n], strict=False))
        kept = next((i for i, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if kept < len(self.tokens):
            self.cache.crop(kept - len(self.tokens))
        self.tokens, self.calls = tokens, self.calls + 1
        new = torch.tensor([tokens[kept:]])
        return self.model(new, past_key_values=self.cache, logits_to_keep=n).logits[0]


def agreement(pair, key, replacement):
    keys = random.split(key, len(pair[0]))
    first, second = (
        torchmx.sample_categorical(x, key=keys, replacement=replacement, **SETTINGS) for x in pair
    )
    return (first == second).float().mean()


@torch.no_grad()
def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DRAFT)
    load = transformers.AutoModelForCausalLM.from_pretrained
    target, draft = (load(name, dtype=torch.float32) for name in (TARGET, DRAFT))
    scored, calls = [], 0
    for seed, prompt in runpy.run_path(ROOT / "docs/examples/generate.py")["PROMPTS"].items():
        tokens, checker = tokenizer(prompt).input_ids, Cached(target)
        request = tokens, len(tokens) + TOKENS, random.key(seed)
        plain = guide().speculate(Cached(target), None, *request, 0)
        is_same = guide().speculate(checker, Cached(draft), *request, LOOKAHEAD) == plain
        print(f"{seed}: {'the same' if is_same else 'another'} text")
        calls += checker.calls
        scored.append([Cached(model)(plain[:-1], TOKENS) for model in (target, draft)])
    pair = [torch.cat(logits) for logits in zip(*scored, strict=True)]
    print(f"{calls} calls of the target for {len(pair[0])} tokens")
    for replacement in (False, True):
        rate = sum(agreement(pair, random.key(seed), replacement) for seed in range(KEYS)) / KEYS
        print(f"One key, {replacement=}: {rate:.1%}")
    p, q = (torchmx.categorical_log_softmax(x, **SETTINGS).exp() for x in pair)
    print(f"Rejection sampling: {torch.minimum(p, q).sum(-1).mean():.1%}")


if __name__ == "__main__":
    main()
