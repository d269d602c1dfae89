"""Turn run folders that share an encoder into the shipped checkpoints, each under its folder's name, with a card."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mechicl import load
from mechicl.analysis.accuracy import measure_accuracy
from mechicl.config import Config, flag_of
from mechicl.data.pixels import first_ids
from mechicl.evaluate import COLUMNS, table_row
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.shipped import SHIPPED

IMAGES = "omniglot-images.safetensors"
_FEW, _WHOLE_CLASSES = 8, 100
_EPISODES, _SEED = 2000, 0

_CARD = """# {name}

A {layers}-layer Transformer behind a frozen ResNet, trained on Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015) with
{classes:,} classes, Zipf exponent {alpha:g} and `p_bursty` {p_bursty:g}. All 184 spare classes are held out.
It is one run, of seed {seed}.

```
{command}
```

## Accuracy

From `python -m mechicl.evaluate --checkpoint {name}`: {episodes:,} episodes a row, seed {episode_seed},
with 95% intervals that resample characters and label pairs. Ranks are the labels' for ICL and the classes' for IWL.

{table}

## How it differs from the paper

- Images are 28 × 28 with ink as 1, where the paper's are 105 × 105 with white as 1.
- The ResNet is pre-trained by a contrastive loss and frozen, not trained jointly.
  It uses {encoder_channels} of its 64 output channels.
- Label embeddings start with std 0.3, and the output weights as a copy of them. MLP outputs, and attention outputs
  past the second layer, start at a tenth of their usual scale.
- Adam runs for {steps:,} steps at {learning_rate:g} with linear decay over the last quarter, not for 500,000 at 3e-4.

The shared table holds all 20 images of each held-out class and of the {whole} commonest classes, and the first {few} of
the others. Training used all 20.
"""


def trimmed(images: StoredImages, config: Config) -> StoredImages:
    """Enough images a class for every kind of episode, in a table small enough to ship."""
    assert images.embeddings is not None
    classes = torch.arange(len(images.counts))
    counts = torch.where(classes >= config.classes - _WHOLE_CLASSES, images.counts, images.counts.clamp(max=_FEW))
    owner = classes.repeat_interleave(images.counts)
    kept = torch.arange(len(owner)) - first_ids(images.counts)[owner] < counts[owner]
    return replace(images, counts=counts, embeddings=images.embeddings[kept])


def card(name: str, config: Config) -> str:
    changed = {key: value for key, value in asdict(config).items() if value != getattr(Config, key)}
    if config.encoder:
        changed.pop("encoder_steps", None)
    flags = " ".join(f"{flag_of(key)} {value}" for key, value in changed.items())
    rows = [COLUMNS, ["---"] * len(COLUMNS), *map(table_row, measure_accuracy(load(name), _EPISODES, _SEED))]
    return _CARD.format(
        name=name,
        command=f"python -m mechicl.train {flags} --out runs/{name}",
        table="\n".join(f"| {' | '.join(row)} |" for row in rows),
        episodes=_EPISODES,
        episode_seed=_SEED,
        whole=_WHOLE_CLASSES,
        few=_FEW,
        **asdict(config),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    runs = [RunFolder.find(path) for path in parser.parse_args().runs]
    shared = StoredImages.load(runs[0].images_file)
    for run in runs:
        torch.testing.assert_close(StoredImages.load(run.images_file).embeddings, shared.embeddings, atol=0, rtol=0)
    trimmed(shared, runs[0].read_config()).save(SHIPPED / IMAGES)
    for run in runs:
        config, shipped = run.read_config(), RunFolder(SHIPPED / run.path.name)
        config = replace(config, data="omniglot", encoder=Path(config.encoder).name)
        shipped.path.mkdir(exist_ok=True)
        shipped.write_config(config, images=f"../{IMAGES}")
        shipped.model_file.write_bytes(run.model_file.read_bytes())
        shipped.metrics_file.write_bytes(run.metrics_file.read_bytes())
        (shipped.path / "README.md").write_text(card(run.path.name, config), encoding="utf-8")


if __name__ == "__main__":
    main()
