"""What a model is made of, beyond its weights: hooks, adapters and other parts that a user has put in.

A trial on a few prompts cannot find a part that acts only on other prompts. So these questions are answered from the
modules themselves, and whatever is not known counts as changing the model.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from probes.core.checks import Model, ProbeError

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_WIRING = (
    "transformer_lens.model_bridge.component_setup",
    "transformer_lens.model_bridge.generalized_components.",
    "transformer_lens.model_bridge.supported_architectures.",
    "transformers.",
    "accelerate.",
)
"""These attach hooks of their own, which belong to the model. The rest of TransformerLens wraps users' hooks."""
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_LIBRARIES = ("torch.nn.modules.", "transformer_lens.", "transformers.")

_MERGE = "open it with probes.load_model, or merge its adapter first with PEFT's merge_and_unload()"


def is_bridge(model: Model) -> bool:
    """Whether it is TransformerLens's wrapper of a Hugging Face model, or a part of one."""
    return hasattr(model, "original_model") or hasattr(model, "original_component")


def wrapped_config(model: Model) -> Any:
    """The Hugging Face model's own settings, or ``None``."""
    return getattr(getattr(model, "original_model", None), "config", None)


def is_hook_point(module: nn.Module) -> bool:
    return "fwd_hooks" in vars(module)


def package_of(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]


def named_parts(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Every module. A bridge's own list lacks the model that it wraps, and what that keeps outside its blocks."""
    seen: set[nn.Module] = set()
    yield from model.named_modules(seen)
    if isinstance(original := getattr(model, "original_model", None), nn.Module):
        yield from original.named_modules(seen, "original_model")


def is_hooked(module: nn.Module) -> bool:
    """Whether a user has given this one module a hook of any kind, or another ``forward``."""
    if "forward" in vars(module) and not _is_wiring(vars(module)["forward"]):
        return True
    hooks = [hook for table in _HOOK_TABLES for hook in vars(module)[table].values()]
    wiring = hooks
    if hooks and is_hook_point(module):
        wiring = [handle.user_hook for handle in vars(module)["fwd_hooks"]]
    return len(hooks) > sum(map(_is_wiring, wiring))


def _is_wiring(function: object) -> bool:
    """By where its code was written, since a wrapper may take on the name of what it wraps."""
    written_in = getattr(getattr(function, "func", function), "__globals__", {})
    return str(written_in.get("__name__")).startswith(_WIRING)


def has_global_hooks() -> bool:
    """Those that PyTorch calls on every module."""
    return any(getattr(every_module, f"_global{table}") for table in _HOOK_TABLES)


def has_hooks(model: Model) -> bool:
    """Forward or backward, TransformerLens's or PyTorch's, anywhere in a model or in a part of one."""
    return has_global_hooks() or any(is_hooked(module) for _, module in named_parts(model))


def is_foreign(module: nn.Module, model: Model = None) -> bool:
    """Whether it comes neither with the ``model`` nor from the libraries that build one, as an adapter does."""
    if type(module).__module__.startswith(_LIBRARIES):
        return False
    if is_bridge(model):
        return package_of(module) != "transformers_modules"
    return package_of(module) != package_of(model)


def is_altered(model: Model) -> bool:
    return has_hooks(model) or any(is_foreign(module, model) for _, module in named_parts(model))


def readable(name: str) -> str:
    return name.replace("._original_component", "") or "the whole model"


def require_unhooked_layers(part: nn.Module, name: str) -> None:
    """For a probe of weights. A hook point's hooks change activations and no weight, so they may stay."""
    for path, module in part.named_modules(prefix=name):
        if is_hooked(module) and not is_hook_point(module):
            raise ProbeError(
                f"This probe reads weights, and would miss the hook on {readable(path)}: remove it, or use "
                "patch_activations."
            )


def require_evaluation_mode(model: Model) -> None:
    # sae-lens attaches its autoencoders in training mode, which changes nothing in them.
    modal = (module for _, module in named_parts(model) if module.training and not is_hook_point(module))
    if any(package_of(module) != "sae_lens" for module in modal):
        raise ProbeError("The model is in training mode, where its activations may vary: call model.eval() first.")


def require_faithful_bridge(model: Model) -> None:
    """A bridge computes attention anew, and does not read every setting of the model that it wraps."""
    if (config := wrapped_config(model)) is None:
        return
    adapters = getattr(model.original_model, "peft_config", {}).values()
    unscaled = not getattr(config, "scale_attn_weights", True)
    ignored = {
        "scale_attn_weights=False": unscaled,
        "is_causal=False": getattr(config, "is_causal", True) is False,
        "an activated LoRA": any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters),
    }
    if setting := next((name for name, present in ignored.items() if present), None):
        mended = unscaled and config.model_type == "gpt2"
        advice = "open the Hugging Face model with probes.load_model" if mended else "use a model without it"
        raise ProbeError(f"This model has {setting}, which TransformerLens's bridge ignores: {advice}.")


@contextmanager
def nothing_skipped(model: Model) -> Iterator[None]:
    """Around a bridge's forward pass. It splits fused layers by their weights, and then never calls them.

    So an adapter or a hook on such a layer would be lost without a word.
    """
    waiting = _additions(model) if hasattr(model, "original_model") else {}

    def arrive(module: nn.Module, _: object) -> None:
        waiting.pop(module, None)

    with ExitStack() as stack:
        for module in waiting:
            stack.enter_context(module.register_forward_pre_hook(arrive))
        yield
    for module, name in waiting.items():
        if is_foreign(module, model):
            advice = _MERGE if package_of(module) == "peft" else "make that change with model.add_hook instead"
            raise ProbeError(
                f"TransformerLens's bridge never calls the {type(module).__name__} from {package_of(module)} at "
                f"{readable(name)}, so it runs another model than yours: {advice}."
            )
        raise ProbeError(
            f"TransformerLens's bridge never calls {readable(name)}, so the hook there would not act: put it on one of "
            "the bridge's hook points, with model.add_hook."
        )


def _additions(model: Model) -> dict[nn.Module, str]:
    """The modules that a user has added or hooked. What an added one calls within itself is its own affair."""
    found = {}
    within = ("?",)
    for name, module in named_parts(model):
        if (
            module in (model, model.original_model)
            or name.startswith(within)
            or is_hook_point(module)
            or isinstance(module, _CONTAINERS)
        ):
            continue
        if is_foreign(module, model) or is_hooked(module):
            found[module] = name
            within = (f"{name}.",) if is_foreign(module, model) else within
    return found


@contextmanager
def without_hooks(model: Model) -> Iterator[None]:
    """Lifts a user's forward hooks from the hook points for a while."""
    points: list[Any] = [module for _, module in named_parts(model) if is_hook_point(module) and is_hooked(module)]
    taken = {point: point._forward_hooks for point in points}
    try:
        for point in points:
            wiring = {handle.hook.id for handle in point.fwd_hooks if _is_wiring(handle.user_hook)}
            point._forward_hooks = OrderedDict(item for item in taken[point].items() if item[0] in wiring)
        yield
    finally:
        for point, hooks in taken.items():
            point._forward_hooks = hooks
