"""Seeded weights in the layout of the authors' Haiku model, with the logits that they must give.

The authors' own logits are in ../shared, which a clone lacks. Running this file rewrites ``haiku_fixture.npz`` with the
port's logits for the seeded weights, and only if the port gives the authors' logits for theirs.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import mechicl

FILE = Path(__file__).with_suffix(".npz")


def seeded_logits(shapes, folder):
    # NumPy guarantees this generator's stream.
    random = np.random.RandomState(0)
    arrays = {}
    for name, shape in sorted(shapes.items()):
        if name.endswith(("/scale", "var_ema/average")):
            arrays[name] = random.uniform(0.5, 1.5, shape)
        else:
            arrays[name] = random.normal(0, np.prod(shape[:-1]) ** -0.5 if name.endswith("/w") else 0.3, shape)
    np.savez(folder / "seeded.npz", **arrays)
    images = random.rand(2, 9, 105, 105) > 0.1
    labels = random.randint(40, size=(2, 9))
    return mechicl.load(folder / "seeded.npz").forward_images(images, labels).detach()


def check_against_the_authors(reference):
    model = mechicl.load(reference / "haiku_weights.npz")
    io = np.load(reference / "haiku_io.npz")
    for logits in (model.forward_images(io["images"], io["labels"]), model(model.tokenize(io["images"], io["labels"]))):
        torch.testing.assert_close(logits, torch.from_numpy(io["logits"]), atol=1e-4, rtol=0)


if __name__ == "__main__":
    check_against_the_authors(reference := Path(__file__).parents[3] / "shared" / "reference")
    shapes = {name: array.shape for name, array in np.load(reference / "haiku_weights.npz").items()}
    with tempfile.TemporaryDirectory() as folder:
        np.savez_compressed(FILE, shapes=json.dumps(shapes), logits=seeded_logits(shapes, Path(folder)).numpy())
