"""The data behind the report's episode viewer."""

import base64
from typing import Any

import torch

from mechicl.report.pictures import pictures
from mechicl.studies.failure.names import Component
from mechicl.studies.failure.wrong_answers import component_of
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import BATCH, score_episodes
from mechicl.task.episodes import Episodes
from probes import logit_parts, record

_PER_BAND = 3
_TOP = 4
_MOST_PATTERN_BYTES = 900_000


@torch.no_grad()
def viewer_data(reference: Reference, worst: str | None) -> dict[str, Any]:
    """The first few episodes of each band, right or wrong. A very deep model gets fewer, to keep the page small.

    An example of the failure in the band named ``worst`` comes last, and the viewer opens on it.
    """
    heads = reference.model.all_head_labels()
    bands = [*reference.bands, reference.untrained]
    positions = reference.model.cfg.n_ctx
    each = max(1, min(_PER_BAND, _MOST_PATTERN_BYTES // (len(heads) * len(bands) * positions * (positions + 1) // 2)))
    episodes = []
    examples = []
    for index, band in enumerate(bands):
        batch = band.episodes(reference.model, each * len(bands), reference.seed + 1)
        episodes += [_episode(reference, band, batch[row : row + 1]) for row in range(index * each, (index + 1) * each)]
        if band.name == worst:
            batch = band.episodes(reference.model, BATCH, reference.seed + 1)
            scored = score_episodes(reference.model, batch)
            rows = (scored.two_choice * scored.outside).nonzero().flatten().tolist()[:1]
            examples = [_episode(reference, band, batch[row : row + 1]) | {"example": True} for row in rows]
    found = {"heads": heads, "induction": reference.induction_strengths, "groups": list(Component)}
    return found | {"episodes": episodes + examples, "standIns": not reference.model.has_pixels}


def _episode(reference: Reference, band: Band, episode: Episodes) -> dict[str, Any]:
    model = reference.model
    labels = episode.labels[0].tolist()
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    [logits], cache = record(model, episode.tokens, names)
    queries, keys = torch.tril_indices(model.cfg.n_ctx, model.cfg.n_ctx)
    patterns = torch.cat([cache[name][0] for name in names]).cpu()[:, queries, keys]
    shown = list(dict.fromkeys([*logits.topk(_TOP).indices.tolist(), *episode.answers[0].tolist()]))
    shown.sort(key=lambda label: -logits[label].item())
    trained = slice(reference.layout.trained_labels)
    components, parts, _ = logit_parts(
        model, episode.tokens.expand(len(shown), -1), episode.tokens.new_tensor(shown)[:, None], mean_of=trained
    )
    predictions = []
    for label, column in zip(shown, parts.T.tolist(), strict=True):
        by_component = dict(zip(components, column, strict=True))
        sums = [
            sum(logit for name, logit in by_component.items() if component_of(reference, name) == group)
            for group in Component
        ]
        predictions.append(
            {
                "label": label,
                "rank": reference.layout.rank_of(label),
                "probability": logits.softmax(dim=0)[label].item(),
                "logit": (logits[label] - logits[trained].mean()).item(),
                "parts": sums,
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
