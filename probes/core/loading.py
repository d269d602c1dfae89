"""Opening a language model. transformers and TransformerLens take seconds to import, so they come in late.

TransformerLens's own loader is never called: it takes a folder's name for an alias on the Hub, and may run pip.
"""

import os
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from probes.core.checks import Model, ProbeError, describe
from probes.core.modes import exact

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_SPARE_BYTES = 1.5e9
_FEWEST_TOKENS = 8
_LONGEST_CAUSE = 1000
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")


@exact
def load_model(
    source: str | os.PathLike[str] | nn.Module,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
) -> Model:
    """Opens a language model for the probes, and checks that it gives the logits of the original.

    A PEFT adapter, such as a LoRA, is merged into the weights. A GPT-2 with ``scale_attn_weights=False`` gets queries
    that are longer by ``sqrt(d_head)``, for the same attention. A tokenizer without a BOS token is not given one. Code
    that comes with a model is never run.

    Args:
        source: A name on the Hugging Face Hub, a folder, or a transformers or PEFT model, which is copied. A name or a
            folder may hold an adapter. A folder wins over a name on the Hub.
        tokenizer: The model's tokenizer, which is copied. By default, the one that is stored with the model, if any.
        device: Where to put the model. By default the CPU, or where a given model is.
        dtype: The weights' type. Most probes need float32 or float64.
        revision: A branch, tag or commit on the Hub, such as Pythia's ``step1000``.

    Returns:
        A ``TransformerBridge`` in evaluation mode.

    Examples:
        >>> lm = probes.load_model("distilbert/distilgpt2")  # doctest: +SKIP
        >>> probes.measure_copying(lm, range(1000, 1010))  # doctest: +SKIP
    """
    from transformers import PreTrainedTokenizerBase

    from probes.core.bridging import bridge, language_model_in

    if dtype not in _DTYPES:
        raise ProbeError(f"dtype={dtype!r} is no type of weights: give one of {', '.join(map(str, _DTYPES))}.")
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ProbeError(f"tokenizer is {describe(tokenizer)}: give one from transformers.AutoTokenizer.")
    device = None if device is None else _checked_device(device)
    if isinstance(source, nn.Module):
        name = language_model_in(source).name_or_path
        wrapped = deepcopy(source)
    elif isinstance(source, str | os.PathLike):
        name = _folder_or_name(source)
        try:
            wrapped = _read_model(name, revision, dtype, device or torch.device("cpu"))
        except ProbeError:
            raise
        except Exception as error:
            # The libraries raise many kinds, for a missing model, a closed network, a damaged file and so on.
            raise ProbeError(
                f"Cannot open {name!r} as a language model. {_cause(error)} Give a name on the Hugging Face Hub, such "
                "as EleutherAI/pythia-70m, which needs a network the first time, or a folder from save_pretrained."
            ) from error
    else:
        raise ProbeError(f"A model is a name, a folder, or a transformers or PEFT model, not {describe(source)}.")
    if tokenizer is None:
        tokenizer = _read_tokenizer(name, revision)
    if tokenizer is None and (base := language_model_in(wrapped).name_or_path) != name:
        tokenizer = _read_tokenizer(base, None)
    return bridge(wrapped.to(device, dtype).eval().requires_grad_(), deepcopy(tokenizer), name or "external")


def _checked_device(device: str | torch.device) -> torch.device:
    try:
        return torch.zeros((), device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ProbeError(f"There is no device {device!r} here: give 'cpu', or a GPU that PyTorch finds.") from error


def _folder_or_name(source: str | os.PathLike[str]) -> str:
    name = os.fspath(source)
    if name and os.path.isdir(folder := os.path.expanduser(name)):
        return os.path.abspath(folder)
    if not isinstance(source, str) or name.startswith((".", "~")) or os.path.isabs(name) or os.path.isfile(name):
        raise ProbeError(f"Cannot open {name!r}, which is not a folder: give the one that save_pretrained wrote.")
    return name


def _read_model(name: str, revision: str | None, dtype: torch.dtype, device: torch.device) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM
    from transformers.utils import find_adapter_config_file

    if revision is not None and os.path.isdir(name):
        raise ProbeError(f"{name} is a folder, which has no revision {revision!r}: leave revision out.")
    if find_adapter_config_file(name, revision=revision):
        if not find_spec("peft"):
            raise ProbeError(f"{name} holds a PEFT adapter, which takes that library to read: pip install peft.")
        # Where the model's own weights lie beside the adapter, transformers reads both.
        if not os.path.isfile(os.path.join(name, "config.json")):
            return _read_adapter(name, revision, dtype, device)
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    config = AutoConfig.from_pretrained(name, **options)
    masked = any(architecture.endswith("ForMaskedLM") for architecture in config.architectures or [])
    kind = AutoModelForMaskedLM if masked else AutoModelForCausalLM
    with torch.device("meta"):
        parameters = kind.from_config(config, trust_remote_code=False).num_parameters()
    _require_memory(name, parameters, dtype, device)
    loaded: Any = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, **options)
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ProbeError(
            f"{name} lacks {len(missing)} of a language model's weights, such as {missing[0]}, which would be random: "
            "save the whole model, with its output layer."
        )
    return module


def _read_adapter(name: str, revision: str | None, dtype: torch.dtype, device: torch.device) -> nn.Module:
    from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights

    config = PeftConfig.from_pretrained(name, revision=revision)
    if not config.base_model_name_or_path:
        raise ProbeError(
            f"The adapter {name} does not name its base model: give load_model a "
            "peft.PeftModel.from_pretrained(base, folder)."
        )
    base: Any = _read_model(_folder_or_name(config.base_model_name_or_path), config.revision, dtype, device)
    tokenizer = _read_tokenizer(name, revision)
    if tokenizer is not None and len(tokenizer) > len(base.get_input_embeddings().weight):
        # An adapter that was trained with new tokens holds the whole of the larger embedding.
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = PeftModel.from_pretrained(base, name, revision=revision, torch_device="cpu")
    stored = load_peft_weights(name, device="cpu", revision=revision)
    if missing := sorted(get_peft_model_state_dict(model, save_embedding_layers=False).keys() - stored.keys()):
        raise ProbeError(
            f"The adapter {name} lacks {len(missing)} of its weights, such as {missing[0]}: save it again, with "
            "save_pretrained of the PEFT model itself."
        )
    return model


def _require_memory(name: str, parameters: int, dtype: torch.dtype, device: torch.device) -> None:
    """Before any weights are downloaded. The probes copy some of them."""
    import psutil

    needed = 2 * dtype.itemsize * parameters + _SPARE_BYTES
    on_gpu = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    if needed > total:
        raise ProbeError(
            f"{name} has {parameters / 1e9:,.1f} billion parameters, and needs about {needed / 1e9:,.0f} GB where "
            f"this {device.type} device has {total / 1e9:,.0f}: choose a smaller model."
        )


def _read_tokenizer(name: str, revision: str | None) -> Any:
    """There is none for a model that was made in memory, or saved without one."""
    from transformers import AutoTokenizer

    local = os.path.isabs(name) or os.path.isdir(name)
    if not name or (local and not any(any(Path(name).glob(pattern)) for pattern in _TOKENIZER_FILES)):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:
        raise ProbeError(
            f"Cannot open the tokenizer of {name!r}. {_cause(error)} Save it beside the model, or give load_model one "
            "as tokenizer=."
        ) from error
    # Where it finds no files, transformers makes a tokenizer of the special tokens alone.
    return tokenizer if len(tokenizer) >= _FEWEST_TOKENS else None


def _cause(error: Exception) -> str:
    """Whole, since the Hub's advice for a gated model comes after the first line."""
    return (" ".join(str(error).split()) or type(error).__name__)[:_LONGEST_CAUSE].rstrip(".") + "."
