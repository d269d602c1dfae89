"""Tiny GPT-2s with constructed weights, in which the right answer is known.

The stream holds some features and their negatives, beside a large constant. LayerNorm then changes next to nothing.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import GPT2Config, GPT2LMHeadModel

_HEADS = 4
_CONSTANT = 30.0


class Blueprint:
    """A model of faint random weights, to which heads are added. The last feature is the constant."""

    def __init__(self, features: int, layers: int, tokens: int, positions: int, noise: float, seed: int) -> None:
        sizes: dict[str, Any] = {"n_embd": 2 * features, "n_layer": layers, "n_head": _HEADS, "n_inner": features}
        sizes |= {"vocab_size": tokens, "n_positions": positions, "bos_token_id": 0, "eos_token_id": 0}
        sizes |= {"tie_word_embeddings": False, "attn_implementation": "eager"}
        self.config = GPT2Config(**sizes)
        with torch.random.fork_rng():
            self.module: Any = GPT2LMHeadModel(self.config).eval().requires_grad_(False)
        self.eye = torch.eye(features)
        draws = torch.Generator().manual_seed(seed)
        varying = self.twinned(self.eye[:-1]) / 2**0.5
        for name, weight in self.module.named_parameters():
            weight.copy_(noise * torch.randn(weight.shape, generator=draws) if weight.ndim == 2 else 0 * weight)
            if name.endswith("c_proj.weight"):
                weight.copy_(weight @ varying.T @ varying)
            elif name.endswith(("c_attn.weight", "c_fc.weight")):
                weight.copy_(varying.T @ varying @ weight)
            elif "ln_" in name and name.endswith("weight"):
                weight.fill_(_CONSTANT / features**0.5)
        self.one = self.eye[-1:] / _CONSTANT
        """Reads as 1 at every position."""

    def twinned(self, features: Tensor) -> Tensor:
        return torch.cat([features, -features], dim=-1)

    def ends(self, embeddings: Tensor, positions: Tensor, outputs: Tensor) -> None:
        self.module.transformer.wte.weight.copy_(self.twinned(embeddings))
        self.module.transformer.wpe.weight.copy_(self.twinned(positions + _CONSTANT * self.eye[-1]))
        self.module.lm_head.weight.copy_(self.twinned(outputs) / 2)

    def head(self, layer: int, head: int, q: Tensor, k: Tensor, v: Tensor, output: Tensor) -> None:
        """Each has a row of features for each of the head's dimensions that is used. Scores are plain products."""
        attention = self.module.transformer.h[layer].attn
        width = len(self.eye) * 2 // _HEADS
        reads = attention.c_attn.weight.view(-1, 3, _HEADS, width)[:, :, head].zero_()
        for part, rows in enumerate((q * width**0.5, k, v)):
            reads[:, part, : len(rows)] = self.twinned(rows).T / 2
        attention.c_proj.weight.view(_HEADS, width, -1)[head].zero_()[: len(output)] = self.twinned(output)

    def built(self) -> Any:
        return build_bridge_from_module(self.module.requires_grad_(), "GPT2LMHeadModel", hf_config=self.config).eval()


def copier(tokens: int = 24) -> Blueprint:
    """L0H1 is a previous-token head and L1H2 an induction head, which copies every token."""
    plan = Blueprint(80, 2, tokens, 20, noise=0.01, seed=0)
    token, previous, output, circle = plan.eye[: 3 * tokens + 2].split(tokens)
    angles = torch.arange(-1, 20) * math.pi / 11
    points = torch.stack([angles.cos(), angles.sin()], dim=1)
    plan.ends(token, points[1:] @ circle, 8 * output)
    back = torch.linalg.lstsq(points[1:], points[:-1]).solution
    plan.head(0, 1, 300 * back.T @ circle, circle, token, previous)
    plan.head(1, 2, 6 * token, previous, token, output)
    return plan


class Planted(NamedTuple):
    model: Any
    edges: list[tuple[str, str]]


def pointer_circuit(redundant: bool, negative: bool, seed: int) -> Planted:
    """The answer is the second token if the first is a pointer, and otherwise the third.

    L0H0 fetches the pointer, which turns the query of L1H1, and that head copies the token. A ``redundant`` L0H2
    fetches it too, and either is enough. A ``negative`` L2H3 takes back some of what L1H1 wrote.
    """
    plan = Blueprint(32, 3, 10, 4, noise=0.07, seed=seed)
    token = plan.eye[:10]
    output = plan.eye[10:20]
    place = plan.eye[20:24]
    fetched = plan.eye[24:25]
    plan.ends(token, place, 6 * output)
    edges = [("L1H1", "logits")]
    for head in (0, 2) if redundant else (0,):
        plan.head(0, head, 12 * plan.one, place[:1], token[1:2], fetched)
        edges += [("embed", f"L0H{head}.v"), (f"L0H{head}", "L1H1.q")]
    turn = torch.cat([10 * fetched - 5 * plan.one, 12 * plan.one])
    plan.head(1, 1, turn, torch.stack([place[1] - place[2], place[1] + place[2]]), token, output)
    if negative:
        plan.head(2, 3, 12 * place, place, output, -0.4 * output)
        edges += [("L1H1", "L2H3.v"), ("L2H3", "logits")]
    return Planted(plan.built(), edges)


def pointer_prompts(n: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Token 1 is the pointer, and the counterfactual has token 0 in its place."""
    answers = 2 + torch.rand(n, 8, generator=torch.Generator().manual_seed(seed)).argsort(dim=1)[:, :2]
    corrupt = torch.nn.functional.pad(answers, (1, 1))
    return corrupt.index_fill(1, torch.tensor([0]), 1), corrupt, answers
