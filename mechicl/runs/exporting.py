"""A model as files that TransformerLens alone can open."""

from pathlib import Path

import safetensors.torch
import torch

from mechicl.errors import MechiclError
from mechicl.model.architecture import EPS
from mechicl.model.clamps import LIFT
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.progress import progress
from mechicl.runs.folder import RunFolder
from mechicl.runs.storage import write_bytes, write_json
from mechicl.runs.version import FORMAT
from mechicl.system import check_writable

_LOADER = Path(__file__).with_name("export_loader.py")
_CHECKED_EPISODES = 8


@torch.no_grad()
def write_export(model: HookedModel, out: Path, episodes: int, seed: int) -> None:
    """The images become ordinary tokens: ``W_E`` gets a row for each, after the labels'."""
    if model.config.clamp:
        raise MechiclError(f"A TransformerLens model cannot hold the clamp {model.config.clamp}: {LIFT}.")
    check_writable(out, folder=True)
    target = RunFolder(out)
    target.require_unused("--out folder")
    cfg = model.cfg
    layout = model.sampler.layout
    tokens = torch.arange(model.embed.size, device=cfg.device)
    rows = []
    with progress("Embedding the images", len(tokens)) as advance:
        for part in tokens.split(4096):
            rows.append(model.token_vectors(part))
            advance(len(part))
    weights = {name: value for name, value in model.state_dict().items() if not name.startswith("encoder.")}
    weights |= {"embed.W_E": torch.cat(rows), "pos_embed.W_pos": model.W_pos}
    batch = sample_episodes(model, "icl", episodes, seed=seed, label_ranks=layout.middle_ranks())
    examples = vars(batch) | {"answers": batch.answers, "logits": model.query_logits(batch.tokens[:_CHECKED_EPISODES])}
    shape = {name: getattr(cfg, name) for name in ("n_layers", "n_heads", "d_model", "d_head", "d_mlp", "n_ctx")}
    settings = {"d_vocab": len(tokens), "d_vocab_out": cfg.d_vocab, "act_fn": "gelu_new", "eps": EPS}
    settings |= {"attn_only": True} if cfg.attn_only else {}
    with target.written_whole("--out folder", last="load.py") as staging:
        for name, tensors in (("model", weights), ("episodes", examples)):
            plain = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
            write_bytes(staging / f"{name}.safetensors", safetensors.torch.save(plain, {"mechicl_export": str(FORMAT)}))
        write_json(staging / "transformer_lens.json", {"config": shape | settings | {"normalization_type": "LN"}})
        write_bytes(staging / "load.py", _LOADER.read_bytes())
