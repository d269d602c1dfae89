"""The fast path of steering and subspace patching. The file of this name in ``hooks/`` is its reference.

As in activation patching, each run resumes at the hook's layer and at the first position that changes.
"""

from jaxtyping import Float
from torch import Tensor

from probes.backends.weights.activation_patching import landing, read, sweep, traces
from probes.backends.weights.forward import WeightsModel
from probes.core.contrast import Shifts, Sides, Sweep
from probes.core.sites import site_of

_LINEAR = ("resid_pre", "resid_mid", "resid_post", "z", "neuron", "attn_out", "mlp_out")


def reaches(hook: str) -> bool:
    """Whether a change there is a linear change to the stream."""
    place = site_of(hook)
    return place is not None and place[0] in _LINEAR


def shift(engine: WeightsModel, sides: Sides, hook: str, shifts: Shifts) -> Sweep:
    place = site_of(hook)
    assert place is not None
    site, layer = place
    base, source = traces(engine, sides, (site,))
    point, stage = landing(engine, site, layer)
    difference = (read(source, site, layer) - read(base, site, layer)).flatten(2)

    def written(change: Float[Tensor, "position episode width"]) -> Float[Tensor, "position episode d_model"]:
        if site == "z":
            return change @ engine.blocks[layer].W_O.flatten(0, 1)
        return change @ engine.blocks[layer].W_out if site == "neuron" else change

    changes = (
        (stage, base[layer][point], 0, written(change.transpose(0, 1).to(difference)))
        for change in shifts.make(difference.transpose(0, 1))
    )
    return sweep(engine, sides, base, source, changes, shifts.size)
