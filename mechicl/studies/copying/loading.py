"""Opening a language model, with its token counts and some text."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM

from mechicl.errors import MechiclError
from mechicl.text_files import read_text
from mechicl.training.memory import total_bytes

_SPARE_BYTES, _FEWEST_TOKENS = 1.5e9, 8
_PASSAGE, _MOST_PASSAGES = 128, 64


def load_language_model(name: str, device: torch.device) -> Any:
    """In float32. Its size is checked before any weights are downloaded."""
    name = str(folder) if name and (folder := Path(name).expanduser()).is_dir() else name
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
        # The probes copy some of the weights.
        if (needed := 2 * 4 * parameters + _SPARE_BYTES) > (total := total_bytes(device)):
            raise MechiclError(
                f"{name} has {parameters / 1e9:,.1f} billion parameters, and needs about {needed / 1e9:,.0f} GB where "
                f"this {device.type} device has {total / 1e9:,.0f}: choose a smaller model."
            )
        model = TransformerBridge.boot_transformers(name, device=device, dtype=torch.float32).eval()
        if len(model.tokenizer) < _FEWEST_TOKENS:
            raise MechiclError(f"{name} has no tokenizer: save one in its folder, with tokenizer.save_pretrained.")
        return model
    except MechiclError:
        raise
    except Exception as error:
        # The libraries raise many kinds, for a missing model, a closed network, a damaged file and so on.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise MechiclError(
            f"Cannot open {name!r} as a causal language model ({cause}). Give a name on the Hugging Face Hub, such as "
            "EleutherAI/pythia-70m, which needs a network the first time, or a folder with a model and its tokenizer."
        ) from error


def read_counts(path: Path, tokens: int) -> Float[Tensor, " token"]:
    try:
        counts = torch.from_numpy(np.load(path, mmap_mode="r").astype(np.float64))
    except (ValueError, EOFError, AttributeError, TypeError) as error:
        raise MechiclError(f"{path} is not an array of numbers: save the counts with numpy.save.") from error
    if counts.ndim != 1 or len(counts) < tokens or not (counts.isfinite() & (counts >= 0)).all():
        raise MechiclError(f"{path} must hold a count, of 0 or more, for each of the model's {tokens:,} token ids.")
    return counts[:tokens]


def read_passages(path: Path, model: Any) -> Int[Tensor, "passage position"]:
    """The text's first passages. Half are for the repair and half for its test."""
    width, text = min(_PASSAGE, model.cfg.n_ctx), read_text(path)
    ids = model.tokenizer.encode(text[: 20 * width * _MOST_PASSAGES], add_special_tokens=False, verbose=False)
    if (passages := min(len(ids) // width, _MOST_PASSAGES)) < (least := 2 * max(2, -(-model.cfg.d_model // width))):
        raise MechiclError(
            f"{path} has {len(ids):,} tokens, too few for a repair and its test: give {least * width:,}."
        )
    return torch.tensor(ids[: passages * width], device=model.W_U.device).view(passages, width)
