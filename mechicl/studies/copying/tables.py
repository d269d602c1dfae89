"""A language model's study as tables, for the command and the docs."""

from collections.abc import Iterator
from typing import Any

from mechicl.studies.copying.study import Study
from mechicl.studies.shared.intervals import Estimate
from mechicl.text import Table

SCORINGS = {"two_choice": "two-choice", "full": "full output", "outside": "answer outside"}
_LONGEST_TOKEN, _FAILING = 40, 0.25


def cell(estimate: dict[str, float] | None, spec: str = "z.2f") -> str:
    return "" if estimate is None else format(Estimate(**estimate), spec)


def entry(result: dict[str, Any], *labels: str) -> dict[str, float]:
    """Of a probe's result, by its labels along each axis."""
    ends = {"value": result["values"], "low": result["low"], "high": result["high"]}
    for along, label in zip(result["axes"].values(), labels, strict=True):
        ends = {name: end[along.index(label)] for name, end in ends.items()}
    return ends


def escaped(token: str) -> str:
    """In ASCII and in quotes, so that no token can pass for another or steer the terminal."""
    return ascii(token[:_LONGEST_TOKEN]) + "..." * (len(token) > _LONGEST_TOKEN)


def tables(study: Study) -> Iterator[Table]:
    ranked = "by their counts" if study["ranked_by"] == "count" else "by their ids, which roughly follow frequency"
    yield Table(
        f"Tokens are ranked {ranked}. Two-choice accuracy compares the right label with the other one, and full output "
        "with every token. An answer outside is neither label.",
        ["band", "tokens", *SCORINGS.values()],
        [[name, str(band["tokens"]), *(cell(band[key]) for key in SCORINGS)] for name, band in study["bands"].items()],
    )
    listed = {row["id"]: row for row in study["worst"] + study["sample"] if row["full"] <= _FAILING}
    failing = list(listed.values())[: len(study["worst"])]
    yield Table(
        f"Tokens that the model copies in at most {_FAILING:.0%} of the prompts, among those drawn and the "
        f"{len(study['worst'])} worst by the forecast of {study['candidates']:,}: "
        + (f"{len(listed)}, of which these come first. --json has them all." if listed else "none."),
        ["token", "id", "forecast", *SCORINGS.values()],
        [[escaped(r["text"]), str(r["id"]), *(f"{r[key]:.2f}" for key in ("forecast", *SCORINGS))] for r in failing],
    )
    reliability = study["reliability"]
    ceiling = (
        "cannot be told"
        if reliability is None
        else f"is {reliability:.2f}, so about {reliability**0.5:.2f} is the best possible"
    )
    yield Table(
        f"What predicts a drawn token's full-output accuracy. The measurement's reliability {ceiling}. The forecast's "
        f"mean error is {cell(study['error'])}.",
        ["predictor", "rank correlation"],
        [[name, cell(found) or "none"] for name, found in study["correlations"].items()],
    )
    yield from _explanation(study["explanation"]) if "explanation" in study else [Table(study["unexplained"], [], [])]
    if "repair" in study:
        yield repairs(study["repair"])


def _explanation(found: dict[str, Any]) -> Iterator[Table]:
    ablation, reference = found["ablation"], found["reference"]
    yield Table(
        f"Induction heads: {' '.join(found['heads'])}. On the {reference}, ablating them takes two-choice "
        f"accuracy from {ablation['baselines']['intact']:.2f} to {cell(entry(ablation, 'ranked'))}, and as many "
        f"random heads to {cell(entry(ablation, 'random'))}. They copy so many logits from each source at the label's "
        "position:",
        ["source", *(bands := found["sources"]["axes"]["band"])],
        [
            [name, *(cell(entry(found["sources"], band, name)) for band in bands)]
            for name in found["sources"]["axes"]["source"]
        ],
    )
    lost, others = found["shortfall"], [band for band in bands if band != reference]
    yield Table(
        f"The logits of margin over the best rival that each factor loses, against the {reference}. Where a band "
        "surely falls short, each factor's share of that follows.",
        ["factor", *others],
        [[name, *(loss(lost, band, name) for band in others)] for name in lost["axes"]["factor"]],
    )


def loss(shortfall: dict[str, Any], band: str, factor: str) -> str:
    part, whole = entry(shortfall, band, factor), entry(shortfall, band, "all")
    return cell(part, "z.1f") + (f", {part['value'] / whole['value']:z.0%}" if whole["low"] > 0 else "")


def repairs(repair: dict[str, Any]) -> Table:
    return Table(
        f"Repairing the {repair['tokens']:,} worst tokens by the forecast: full-output accuracy, and the loss added to "
        f"the {repair['loss']:.2f} nats of {repair['text_tokens']:,} other tokens of the text.",
        ["change", "those tokens", "other tokens", "loss added"],
        [
            [
                name + (f", of {row['bonus']:.1f}" if "bonus" in row else ""),
                *map(cell, (row["repaired"], row["others"])),
                cell(row.get("loss added"), "z.4f"),
            ]
            for name, row in repair["rows"].items()
        ],
    )
