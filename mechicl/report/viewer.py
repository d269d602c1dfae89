"""The data behind the report's episode viewer."""

import base64
from typing import Any

import torch

from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.report.pictures import pictures
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.heads import induction_heads
from mechicl.studies.shared.scoring import BATCH, score_episodes
from mechicl.task.episodes import Episodes
from probes import logit_parts, record

_PER_BAND = 3
_TOP = 4
_MOST_PATTERN_BYTES = 900_000


@torch.no_grad()
def viewer_data(model: HookedModel, seed: int, worst: str | None) -> dict[str, Any]:
    """The first few episodes of each band, right or wrong. A very deep model gets fewer, to keep the page small.

    An example of the failure in the band named ``worst`` comes last, and the viewer opens on it.
    """
    heads = model.all_head_labels()
    layout = model.sampler.layout
    bands = [Band.at(layout, ranks) for ranks in (*layout.label_bands(), None)]
    positions = model.cfg.n_ctx
    each = max(1, min(_PER_BAND, _MOST_PATTERN_BYTES // (len(heads) * len(bands) * positions * (positions + 1) // 2)))
    episodes = []
    examples = []
    for index, band in enumerate(bands):
        batch = band.episodes(model, each * len(bands), seed + 1)
        episodes += [_episode(model, band, batch[row : row + 1]) for row in range(index * each, (index + 1) * each)]
        if band.name == worst:
            batch = band.episodes(model, BATCH, seed + 1)
            scored = score_episodes(model, batch)
            rows = (scored.two_choice * scored.outside).nonzero().flatten().tolist()[:1]
            examples = [_episode(model, band, batch[row : row + 1]) | {"example": True} for row in rows]
    induction = induction_heads(
        model, sample_episodes(model, "icl", BATCH, seed=seed, label_ranks=layout.middle_ranks())
    )
    found = {"heads": heads, "induction": induction}
    return found | {"episodes": episodes + examples, "standIns": not model.has_pixels}


def _episode(model: HookedModel, band: Band, episode: Episodes) -> dict[str, Any]:
    labels = episode.labels[0].tolist()
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    [logits], cache = record(model, episode.tokens, names)
    queries, keys = torch.tril_indices(model.cfg.n_ctx, model.cfg.n_ctx)
    patterns = torch.cat([cache[name][0] for name in names]).cpu()[:, queries, keys]
    shown = list(dict.fromkeys([*logits.topk(_TOP).indices.tolist(), *episode.answers[0].tolist()]))
    shown.sort(key=lambda label: -logits[label].item())
    trained = slice(model.sampler.layout.trained_labels)
    components, parts, _ = logit_parts(
        model, episode.tokens.expand(len(shown), -1), episode.tokens.new_tensor(shown)[:, None], mean_of=trained
    )
    predictions = []
    for label, column in zip(shown, parts.T.tolist(), strict=True):
        by_component = dict(zip(components, column, strict=True))
        predictions.append(
            {
                "label": label,
                "rank": model.sampler.layout.rank_of(label),
                "probability": logits.softmax(dim=0)[label].item(),
                "logit": (logits[label] - logits[trained].mean()).item(),
                "heads": [round(by_component[head], 2) for head in model.all_head_labels()],
            }
        )
    return {
        "band": band.name,
        "labels": labels,
        "matches": (episode.classes[0] == episode.classes[0, -1]).tolist(),
        "pictures": pictures(model, episode),
        "attention": base64.b64encode((patterns * 255).round().byte().numpy().tobytes()).decode(),
        "predictions": predictions,
    }
