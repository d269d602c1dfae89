"""Tiny language models with a tokenizer, under which words have one token or several."""

from functools import cache

import torch
from tiny_models import unwrapped
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import probes

PAIRS = [
    ("Kenya", "Nairobi"),
    ("India", "New Delhi"),
    ("Peru", "Lima"),
    ("Italy", "Rome"),
    ("Norway", "Oslo"),
    ("Chad", "Ndjamena"),
    ("Cuba", "Havana"),
    ("Mali", "Bamako"),
    ("Fiji", "Suva"),
    ("Togo", "Lome"),
    ("Iran", "Tehran"),
    ("Laos", "Vientiane"),
]
_WHOLE = ["ĠNew", "ĠRome", "ĠLima", "ĠOslo", "ĠDelhi", "ĠYork", "Ġis", "Peru", "Cuba", "13", "1352", "52"]


def tokenizer(bos=False):
    pieces = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *_WHOLE]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A <s>", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>")


def original(family="gpt2"):
    settings = {"num_key_value_heads": 2} if family == "llama" else {}
    return unwrapped(family, vocab_size=len(tokenizer()), bos_token_id=0, eos_token_id=0, **settings)


@cache
def language_model(family="gpt2"):
    """The Llama's tokenizer opens and ends each text with a token of its own."""
    return probes.load_model(original(family), tokenizer=tokenizer(bos=family == "llama"))


@torch.no_grad()
def log_prob(module, words, prompt, answer, start=()):
    """By transformers alone."""
    before, after = (words.encode(text, add_special_tokens=False) for text in (prompt, answer))
    logits = module(torch.tensor([[*start, *before, *after]])).logits[0, -len(after) - 1 : -1]
    return logits.log_softmax(dim=1)[range(len(after)), after].sum()
