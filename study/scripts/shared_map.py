"""Whether one map copies every label, measured in the weights. It is a metric for ``sweep --metric``."""

import torch
import torch.nn.functional as F
from mechicl.studies.forecast.copy_vectors import mean_field
from mechicl.studies.forecast.fidelity import copy_vectors, require_mean_field

from mechicl.model.architecture import centred, fold_norm
from mechicl.model.hooked import HookedModel
from mechicl.seeds import stream
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.unembedding import folded_unembedding
from probes import exact

_RANDOM_LABELS = 4096


@exact
def shared_map(model: HookedModel, seed: int = 0) -> dict[str, float]:
    """The map from an embedding to its copy vector, and how each band's own weights fit it.

    The map is fitted by least squares on random embeddings, which no training has seen, and ends with the final
    LayerNorm's gain. ``linear`` is the share of their copy vectors' variance that it explains. ``identity`` is the
    share of its squared norm that lies along the identity: 1 if it returns every embedding as it was, and about 1 /
    d_model² for a random matrix. For each band, ``alignment`` is the mean cosine of a label's copy vector with its
    output weights, and ``norm`` is the mean norm of those weights, as a multiple of the reference band's.
    """
    require_mean_field(reference := Reference(model, seed))
    layout = reference.layout
    weights = folded_unembedding(model)[0]
    size = model.W_E[reference.untrained.labels.start :].std()
    embeddings = centred(
        size * torch.randn(_RANDOM_LABELS, model.cfg.d_model, generator=stream(seed, "labels")).to(size)
    )
    written = mean_field(reference).copy_vectors(embeddings)
    written = written - written.mean(dim=0)
    fitted = torch.linalg.pinv(embeddings, rtol=1e-4) @ written
    through_norm = centred(fitted @ fold_norm(model.ln_final.w, torch.eye(model.cfg.d_model).to(fitted)))
    found = {
        "linear": 1 - (written - embeddings @ fitted).square().sum() / written.square().sum(),
        "identity": through_norm.trace().square() / ((model.cfg.d_model - 1) * through_norm.square().sum()),
    }
    bands = {"commonest": Band.at(layout, layout.commonest_ranks()), "middle": reference.band}
    bands |= {"rarest": Band.at(layout, layout.rarest_ranks()), "untrained": reference.untrained}
    cosines = F.cosine_similarity(copy_vectors(reference), weights)
    norms = weights.norm(dim=1)
    for name, band in bands.items():
        found[f"alignment_{name}"] = cosines[list(band.labels)].mean()
        found[f"norm_{name}"] = norms[list(band.labels)].mean() / norms[list(reference.band.labels)].mean()
    return {name: value.item() for name, value in found.items()}
