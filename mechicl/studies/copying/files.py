"""Reading a language model's token counts, and some text."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.text_files import read_text

_PASSAGE = 128
_MOST_PASSAGES = 64


def read_counts(path: Path, tokens: int) -> Float[Tensor, " token"]:
    try:
        counts = torch.from_numpy(np.load(path, mmap_mode="r").astype(np.float64))
    except (ValueError, EOFError, AttributeError, TypeError) as error:
        raise MechiclError(f"{path} is not an array of numbers: save the counts with numpy.save.") from error
    if counts.ndim != 1 or len(counts) < tokens or not (counts.isfinite() & (counts >= 0)).all():
        raise MechiclError(f"{path} must hold a count, of 0 or more, for each of the model's {tokens:,} token ids.")
    return counts[:tokens]


def read_passages(path: Path, model: Any) -> Int[Tensor, "passage position"]:
    """The text's first passages, opened as the prompts are. Half are for the repair and half for its test."""
    bos = model.tokenizer.bos_token_id
    start = [] if bos is None else [bos]
    width = min(_PASSAGE, model.cfg.n_ctx) - len(start)
    least = 2 * max(2, math.ceil(model.cfg.d_model / width))
    most = max(least, _MOST_PASSAGES)
    text = read_text(path)[: 20 * width * most]
    ids = model.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    passages = min(len(ids) // width, most)
    if passages < least:
        raise MechiclError(
            f"{path} has {len(ids):,} tokens, too few for a repair and its test: give {least * width:,}."
        )
    rows = [start + ids[index * width : (index + 1) * width] for index in range(passages)]
    return torch.tensor(rows, device=model.W_U.device)
