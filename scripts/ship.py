"""Turn run folders into shipped checkpoints, each under its folder's name, with a card.

Runs with a frozen encoder must share it, and get one table of embeddings. A jointly trained run gets its own.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mechicl import load
from mechicl.config import MIN_IMAGES, PRESETS, Config, flag_of
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.runs.matching import origin
from mechicl.runs.storage import read_tensors, write_tensors
from mechicl.shipped import SHIPPED
from mechicl.studies.accuracy.study import measure_accuracy
from mechicl.sweeps.conditions import THE_CURE
from mechicl.task.images.pixel_bank import first_ids
from mechicl.training.logs import save_curves
from mechicl.training.pretrain import embed_all

IMAGES = "omniglot-images.safetensors"
STUDY = Path(__file__).parents[1] / "study"
_WHOLE_CLASSES = 100
_EPISODES = 2000
_SEED = 0

_CARD = """# {name}

A {layers}-layer Transformer behind a {encoder_kind} ResNet, trained on Omniglot (Lake, Salakhutdinov and
Tenenbaum, 2015) with {classes:,} classes, Zipf exponent {alpha:g} and `p_bursty` {p_bursty:g}.
All {heldout} spare classes are held out. It is one run, of seed {seed}.

```
{command}
```
{curve}
## Accuracy

From `python -m mechicl.evaluate --checkpoint {checkpoint}`: {episodes:,} episodes a row, seed {episode_seed},
with 95% intervals that resample characters and label pairs. Ranks are the labels' for ICL and the classes' for IWL.

{table}
{beside_the_paper}
## How it differs from the paper

{departures}

The {table_kind} table holds all 20 images of each held-out class and of the {whole} commonest classes, and the
first {few} of the others. Training used all 20.{rounded}
"""

_ROUNDED = """ To save space, that table is rounded to 8 bits, and the label embeddings and output
weights to 16."""

_QUICK_DEPARTURES = """- Images are 28 × 28 with ink as 1, where the paper's are 105 × 105 with white as 1.
- The ResNet is pre-trained by a contrastive loss and frozen, not trained jointly.
  It uses {encoder_channels} of its 64 output channels.
- Label embeddings start with std 0.3, and the output weights as a copy of them. MLP outputs, and attention outputs
  past the second layer, start at a tenth of their usual scale.
- Adam runs for {steps:,} steps at {learning_rate:g} with linear decay over the last quarter, not for 500,000 at 3e-4."""  # noqa: E501

_CURE = """
- The label embeddings and the output weights are one frozen matrix, and there is no output bias. That is
  [the cure](../../study/README.md#the-cure) for the selection failure."""

_BESIDE_THE_PAPER = """
At this α the paper reports two-choice ICL of 0.88 under labels 0 and 1. Its IWL is 0.94 on the ten commonest classes,
and near 0 on the rest. [Findings](../../study/README.md) compares ours with the paper's.
"""

# For each setting in which a run may leave the paper preset: what to say if it does.
_DEPARTURES = {
    "image_size": "Images are {image_size} × {image_size}, where the paper's are 105 × 105.",
    "learning_rate": "The rate peaks at {learning_rate:g}, not at 0.0003.",
    "heldout_characters": "{heldout_characters} characters are held out, not 10, as in the other checkpoints.",
    "ranking_seed": "Seed {ranking_seed} shuffles the ranks, so it has other common classes than the rest.",
    "layers": "It has {layers} layers, not 12.",
    "p_repeat": "In a share of {p_repeat:g} of the bursty episodes, the query is an exact repeat of its matches.",
    "encoder_steps": "Before the joint training, the ResNet is pre-trained for {encoder_steps:,} steps by a "
    "contrastive loss, and its outputs are\n  centred and scaled.",
    "encoder_channels": "The ResNet uses {encoder_channels} of its 64 output channels. The others are held at zero.",
    "norm_episodes": "Batch norm has `--norm-episodes {norm_episodes}` (0 is the whole batch), not 2.",
    "precision": "It has `--precision {precision}`, where the preset has `fp32`.",
    "steps": "It trains for {steps:,} steps, not for 500,000.",
}
_RECORDING = ("eval_every", "eval_episodes", "snapshots", "seed")


def few(config: Config) -> int:
    """Images kept of most classes. A table of a model's own must fit into 22 MB with its weights."""
    return MIN_IMAGES if config.joint else 8


def trimmed(images: StoredImages, config: Config) -> StoredImages:
    """Enough images a class for every kind of episode, in a table small enough to ship."""
    classes = torch.arange(len(images.counts))
    counts = torch.where(
        classes >= config.classes - _WHOLE_CLASSES, images.counts, images.counts.clamp(max=few(config))
    )
    if images.embeddings is None:
        return replace(images, counts=counts)
    owner = classes.repeat_interleave(images.counts)
    kept = torch.arange(len(owner)) - first_ids(images.counts)[owner] < counts[owner]
    return replace(images, counts=counts, embeddings=images.embeddings[kept])


def changes(config: Config, preset: str) -> dict[str, object]:
    return {key: value for key, value in asdict(config).items() if value != getattr(PRESETS[preset], key)}


def departures(config: Config) -> str:
    if not config.joint:
        return _QUICK_DEPARTURES.format(**asdict(config)) + (_CURE if config == config.override(THE_CURE) else "")
    changed = changes(config, "paper")
    if unknown := changed.keys() - {*_DEPARTURES, *_RECORDING}:
        raise SystemExit(f"The card must name every departure from the paper: add {min(unknown)} to _DEPARTURES.")
    lines = [f"- {text.format(**asdict(config))}" for key, text in _DEPARTURES.items() if key in changed]
    lines.append("- Our ICL test draws two distinct classes, where the paper's may draw one twice.")
    rest = (
        "All else is [the paper's protocol](../../docs/protocol.md), with its initial weights, its independent output"
    )
    return "\n".join([*lines, "", rest, "weights and the shape of its schedule."])


def card(folder: RunFolder) -> str:
    model = load(folder.path)
    config, name = folder.read_config(), folder.path.name
    in_wheel = folder.path.resolve().parent == SHIPPED.resolve()
    changed = changes(config, "paper-28" if config.joint else "quick")
    if config.encoder:
        changed.pop("encoder_steps", None)
    flags = " ".join(flag_of(key) if value is True else f"{flag_of(key)} {value}" for key, value in changed.items())
    table = measure_accuracy(model, _EPISODES, _SEED).tables()["accuracy"]
    curve = f"\n![Loss and accuracies over training, on {config.eval_episodes} episodes a point](learning-curve.png)\n"
    return _CARD.format(
        name=name,
        checkpoint=name if in_wheel else f"{STUDY.name}/{name}",
        rounded="" if in_wheel else _ROUNDED,
        encoder_kind="jointly trained" if config.joint else "frozen",
        heldout=len(model.sampler.layout.heldout),
        command=f"python -m mechicl.train {'--preset paper-28 ' if config.joint else ''}{flags} --out runs/{name}",
        curve=curve if config.joint else "",
        table=table.to_markdown(),
        beside_the_paper=_BESIDE_THE_PAPER if config.joint and config.layers == 12 else "",
        episodes=_EPISODES,
        episode_seed=_SEED,
        departures=departures(config),
        table_kind="embedding" if config.joint else "shared",
        whole=_WHOLE_CLASSES,
        few=few(config),
        **asdict(config),
    )


def ship(run: RunFolder, name: str, step: int | None, to_study: bool) -> None:
    config = run.read_config()
    shipped = RunFolder((STUDY if to_study else SHIPPED) / name)
    config = replace(config, data="omniglot", encoder=Path(config.encoder).name)
    if step is not None:
        if config.schedule != "inverse-sqrt":
            raise SystemExit(f"The schedule of {run.path} depends on its length, so a snapshot is no run of its own.")
        config = replace(config, steps=step, snapshots=PRESETS["paper"].snapshots)
    encoder = load(run.path, step=step).encoder
    shipped.path.mkdir(exist_ok=True)
    shipped.write_config(config, "images.safetensors" if config.joint else f"../{IMAGES}")
    shipped.write_metrics(rows := [row for row in run.read_metrics() if row["step"] <= config.steps])
    if config.joint:
        images = trimmed(run.read_images(), config)
        bank = images.bank(config)
        assert bank is not None
        images = replace(images, embeddings=embed_all(encoder, bank, config), characters=None)
        images.save(shipped.images_file, eight_bits=to_study)
        save_curves(rows, shipped.plot_file)
    weights = read_tensors(run.model_file if step is None else run.snapshot_file(step))[0]
    if to_study:
        weights |= {table: weights[table].half() for table in ("embed.W_E", "unembed.W_U")}
    write_tensors(shipped.model_file, weights, {"step": config.steps} | origin(config, shipped.read_images()))
    (shipped.path / "README.md").write_text(card(shipped), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--step", type=int, help="ship this snapshot, as if the run had ended there")
    parser.add_argument("--cards", action="store_true", help="only write the cards of these shipped checkpoints again")
    parser.add_argument("--name", help="for one run: its name as a checkpoint, in place of its folder's")
    parser.add_argument("--study", action="store_true", help="write a rounded copy into study/, outside the wheel")
    args = parser.parse_args()
    runs = [RunFolder.find(path) for path in args.runs]
    if args.cards:
        for run in runs:
            (run.path / "README.md").write_text(card(run), encoding="utf-8")
        return
    if frozen := [run for run in runs if not run.read_config().joint]:
        if args.study:
            raise SystemExit(f"{frozen[0].path} has a frozen encoder, and so no table of its own: leave --study out.")
        tables = [trimmed(run.read_images(), run.read_config()) for run in frozen]
        if not frozen[0].read_config().encoder:
            tables[0].save(SHIPPED / IMAGES)
        # Another CPU may round an embedding to the next number in half precision.
        for table in tables:
            torch.testing.assert_close(table.embeddings, StoredImages.load(SHIPPED / IMAGES).embeddings)
    for run in runs:
        ship(run, args.name or run.path.name, args.step, args.study)


if __name__ == "__main__":
    main()
