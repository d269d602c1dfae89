"""Rival explanations of the failure, each as an intervention that removes its supposed cause, with a control.

An episode is compared with its *anchor*: the same images under labels of middle rank, where the failure is least.
No intervention knows which of the context's two labels is right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechicl.episodes.batch import Episodes
from mechicl.failure.subject import Subject
from mechicl.seeds import stream
from probes.running import last_logits, record

Logits = Float[Tensor, "n label"]
Edit = tuple[str, Callable[[Tensor], Tensor | None]]
_SCALE = "ln_final.hook_scale"


class Trial:
    """One batch of episodes, its anchor, and its *twin*: the same images under other labels of its own band."""

    def __init__(
        self, subject: Subject, episodes: Episodes, anchor: Episodes, twin: Episodes, strangers: Tensor
    ) -> None:
        self.subject, self.model = subject, subject.model
        self.episodes, self.anchor, self.twin, self.strangers = episodes, anchor, twin, strangers
        self.layers = range(self.model.cfg.n_layers)
        sites = ("attn.hook_pattern", "attn.hook_z", "hook_mlp_out")
        self.names = [_SCALE, *(f"blocks.{layer}.{site}" for layer in self.layers for site in sites)]
        self.logits, self.cache = record(self.model, episodes.tokens, self.names)
        self._anchored = self._run_anchor()

    def run(self, edits: list[Edit]) -> Logits:
        return last_logits(self.model, self.episodes.tokens, edits)

    def level_biases(self, control: bool) -> Logits:
        return self.logits - self._by_label(self.subject.prior, control)

    def level_norms(self, control: bool) -> Logits:
        model, middle = self.model, slice(self.subject.anchor.labels.start, self.subject.anchor.labels.stop)
        norms = model.W_E.norm(dim=1), model.W_U.norm(dim=0)
        inward, outward = (self._by_label(norm[middle].mean() / norm, control) for norm in norms)
        factors = torch.ones_like(self.episodes.tokens, dtype=inward.dtype)
        factors[:, 1::2] = inward[self.episodes.labels[:, :-1]]
        return (self.run([("hook_embed", lambda x: x * factors[..., None])]) - model.b_U) * outward + model.b_U

    def lend_attention(self, control: bool) -> Logits:
        donor = record(self.model, (self.twin if control else self.anchor).tokens, self.names)[1]
        return self.run(self._attend_as(donor, self.subject.induction))

    def restore_copy(self, control: bool) -> Logits:
        return self.run(self._copy_edits(control))

    def lift_veto(self, control: bool) -> Logits:
        return self.run(self._veto_edits(control))

    def restore_both(self, control: bool) -> Logits:
        return self.run(self._copy_edits(control) + self._veto_edits(control))

    def blind_rivals(self, control: bool) -> Logits:
        """With attention held, the query image can reach the logits only by being recognised."""
        image = self.model.token_vectors(self.strangers) if control else self.subject.prototypes.mean(dim=0)

        def show(vectors: Tensor) -> Tensor:
            return torch.cat([vectors[:, :-1], image.expand_as(vectors[:, -1])[:, None]], dim=1)

        everyone = dict.fromkeys(self.layers, self.logits.new_ones(self.model.cfg.n_heads, dtype=torch.bool))
        held: list[Edit] = [*self._attend_as(self.cache, everyone), (_SCALE, lambda _: self.cache[_SCALE])]
        context = self.episodes.answers
        return self.run([("hook_embed", show), *held]).scatter(1, context, self.logits.gather(1, context))

    def _by_label(self, values: Float[Tensor, " label"], shuffled: bool) -> Float[Tensor, " label"]:
        order = torch.randperm(self.subject.layout.trained_labels, generator=stream(self.subject.seed, "shuffle"))
        return torch.cat([values[order.to(values.device)], values[len(order) :]]) if shuffled else values

    def _attend_as(self, donor: dict[str, Tensor], heads: dict[int, Tensor]) -> list[Edit]:
        def replace(name: str, chosen: Tensor, pattern: Tensor) -> Tensor:
            pattern = pattern.clone()
            pattern[:, chosen, -1] = donor[name][:, chosen, -1]
            return pattern

        names = {f"blocks.{layer}.attn.hook_pattern": chosen for layer, chosen in heads.items()}
        return [(name, partial(replace, name, chosen)) for name, chosen in names.items()]

    def _run_anchor(self) -> dict[str, Tensor]:
        """The anchor's activations when its induction heads look where these episodes' do."""
        edits = self._attend_as(self.cache, self.subject.induction)
        with self.model.hooks([(name, lambda x, hook, edit=edit: edit(x)) for name, edit in edits]):
            return record(self.model, self.anchor.tokens, self.names)[1]

    def _directions(self, episodes: Episodes) -> Float[Tensor, "n 2 d_model"]:
        directions = self.model.tokens_to_residual_directions(episodes.answers)
        return directions - directions.mean(dim=-1, keepdim=True)

    def _top_up(
        self, output: Tensor, ours: Float[Tensor, "n d_model"], theirs: Float[Tensor, "n d_model"], control: bool
    ) -> Tensor:
        """Adds the least with which ``ours`` gives the context's labels what ``theirs`` gives the anchor's."""
        directions, rescale = self._directions(self.episodes), self.cache[_SCALE] / self._anchored[_SCALE]
        lacking = self._directions(self.anchor) @ theirs[..., None] * rescale[:, -1:] - directions @ ours[..., None]
        push = (torch.linalg.pinv(directions) @ lacking)[..., 0]
        if control:
            astray = torch.randn(push.shape, generator=stream(self.subject.seed, "astray")).to(push)
            push = astray * push.norm(dim=1, keepdim=True) / astray.norm(dim=1, keepdim=True)
        return torch.cat([output[:, :-1], output[:, -1:] + push[:, None]], dim=1)

    def _copy_edits(self, control: bool) -> list[Edit]:
        live: dict[int, Tensor] = {}

        def top_up(layer: int, output: Tensor) -> Tensor:
            chosen = self.subject.induction[layer]
            W_O = self.model.get_parameter(f"blocks.{layer}.attn.W_O")[chosen]
            both = live[layer], self._anchored[f"blocks.{layer}.attn.hook_z"]
            ours, theirs = (einsum(z[:, -1, chosen], W_O, "n head d, head d model -> n model") for z in both)
            return self._top_up(output, ours, theirs, control)

        edits: list[Edit] = []
        for layer in self.subject.induction:
            edits.append((f"blocks.{layer}.attn.hook_z", partial(live.__setitem__, layer)))
            edits.append((f"blocks.{layer}.hook_attn_out", partial(top_up, layer)))
        return edits

    def _veto_edits(self, control: bool) -> list[Edit]:
        def top_up(name: str, output: Tensor) -> Tensor:
            return self._top_up(output, output[:, -1], self._anchored[name][:, -1], control)

        return [(name, partial(top_up, name)) for name in self.names if name.endswith("mlp_out")]


@dataclass(frozen=True)
class Test:
    explanation: str
    intervention: str
    control: str
    run: Callable[[Trial, bool], Logits]


_ASTRAY = "a push of the same length in a random direction"
_SHUFFLED = "the same changes, shuffled among the trained labels"
TOGETHER = "weak copy and suppression"

TESTS = (
    Test("prior (biases)", "subtract each label's mean logit", _SHUFFLED, Trial.level_biases),
    Test(
        "prior (norms)",
        "give every label's embedding and output weights the middle ranks' norm",
        _SHUFFLED,
        Trial.level_norms,
    ),
    Test(
        "failed match",
        "make the induction heads attend as they do under middle-rank labels",
        "as they do under other labels of the same band",
        Trial.lend_attention,
    ),
    Test(
        "weak copy",
        "make the induction heads, attending as before, give the context's labels what they give middle-rank ones",
        _ASTRAY,
        Trial.restore_copy,
    ),
    Test(
        "competition",
        "take the logits of labels outside the context from a run that sees the mean image as its query",
        "from a run that sees an unrelated held-out image",
        Trial.blind_rivals,
    ),
    Test(
        "suppression",
        "make the MLPs give the context's labels what they give middle-rank ones",
        _ASTRAY,
        Trial.lift_veto,
    ),
    Test(TOGETHER, "both of those interventions at once", _ASTRAY, Trial.restore_both),
)
