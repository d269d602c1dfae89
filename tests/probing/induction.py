"""A two-layer induction circuit with constructed weights, so that the right answer of every probe is known.

The stream holds the position on a circle (dimensions 0 and 1), an image's class, a label, the class of the previous
token, and the output label, each one-hot. Every code has a negative twin, so that LayerNorm only rescales.
"""

import math

import torch

import mechicl
from mechicl.config import Config
from mechicl.model.architecture import initial_weights, prefixed
from mechicl.model.encoder import Encoder
from mechicl.seeds import stream
from mechicl.task.layout import Layout
from mechicl.task.sampler import Sampler

PREVIOUS = "L0H2"
INDUCTION = "L1H5"
CLASS = 2
LABEL = 8
PREVIOUS_CLASS = 14
OUTPUT = 20
SIZE = 6


def code(start, size=SIZE):
    half = torch.eye(32)[start : start + size]
    return torch.cat([half, -half], dim=1)


def circle(positions):
    angle = positions * 2 * math.pi / 18
    return torch.stack([angle.cos(), angle.sin()], dim=1)


def build():
    config = Config(layers=2, classes=2, heldout_characters=4, init="paper")
    weights = initial_weights(config, SIZE, stream(0))
    # Faint noise everywhere else keeps the other components alive, and beside the point.
    weights = {name: value if name.endswith(".w") else 0.02 * value for name, value in weights.items()}
    weights["embed.W_E"] = code(LABEL)
    weights["unembed.W_U"] = code(OUTPUT).T.contiguous()
    cos, sin = circle(torch.ones(1))[0]
    one_back = torch.tensor([[cos, -sin], [sin, cos]])

    def head(layer, index, query, key, value, output):
        for name, matrix in zip("QKV", (query, key, value), strict=True):
            weights[f"blocks.{layer}.attn.W_{name}"][index] = torch.nn.functional.pad(matrix, (0, 8 - matrix.shape[1]))
        weights[f"blocks.{layer}.attn.W_O"][index] = torch.nn.functional.pad(output, (0, 0, 0, 8 - SIZE))

    head(0, 2, 10 * code(0, 2).T @ one_back, code(0, 2).T, code(CLASS).T, code(PREVIOUS_CLASS) / 8)
    head(1, 5, 0.5 * code(CLASS).T, code(PREVIOUS_CLASS).T, code(LABEL).T, code(OUTPUT) / 16)
    # The first image is its own previous token, so a spare dimension steers the induction head to labels.
    weights["blocks.1.attn.W_K"][5, :, 6] = code(LABEL).sum(dim=0)
    weights["blocks.1.attn.b_Q"][5, 6] = 3
    model = mechicl.HookedModel(weights | prefixed("encoder.", Encoder(28, True, stream(0)).state_dict()), config)
    model.W_pos.copy_(circle(torch.arange(17.0)) @ code(0, 2))
    sampler = Sampler(Layout.plan(config, SIZE), torch.full((SIZE,), 8), config)
    model.attach_images(sampler, code(CLASS).repeat_interleave(8, dim=0), None)
    return model
