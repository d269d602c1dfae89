"""Fill in the docs' tables of results from study/results and the checkpoints' cards.

A table stands between ``<!-- table: FUNCTION ARGUMENT ... -->`` and ``<!-- end -->``. A test checks that it is current.
"""

import re
from functools import cache
from typing import Any

from mechicl.runs.folder import RunFolder
from mechicl.studies.shared.intervals import Estimate
from mechicl.sweeps.published import published
from mechicl.sweeps.tables import Tables
from mechicl.sweeps.views.cells import spread
from mechicl.sweeps.views.dynamics import SUMMARIES
from study.scripts import conflict_tables, cure_tables, language_tables, long_run, paper_tables, selection_tables
from study.scripts.results import RESULTS, ROOT, Rows, read_result

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("study/*.md"))]

_TITLES = {
    "icl_01_two_choice": "ICL, two rarest labels",
    "icl_rare_two_choice": "ICL, 100 rarest, two-choice",
    "icl_rare_full": "full output",
    "icl_band_two_choice": "two-choice",
    "icl_band_full": "full output",
    "iwl_rare": "IWL",
    "iwl_common": "IWL, ten commonest",
    "label_only_full": "label only",
    "flipped_two_choice": "flipped",
    "previous_token": "previous-token score",
    "induction": "induction score",
    "heads_share": "heads' share",
}
_ENDS = ("1 to 10", "12,701 to 12,800")
_MIDDLE = "800 to 1,200"


@cache
def _sweeps() -> Tables:
    return Tables.read(RESULTS)


def _cell(result: dict[str, Any], *at: int) -> str:
    """Of a probe's result."""
    ends = [result[part] for part in ("values", "low", "high")]
    for index in at:
        ends = [end[index] for end in ends]
    return format(Estimate(*ends))


def study(name: str, settings: str, columns: str) -> Rows:
    axes, shown = settings.split(","), columns.split(",")
    rows = [[*(f"`{axis}`" for axis in axes), *(_TITLES[column] for column in shown)]]
    for values, runs in _sweeps().of(name).runs.groupby(axes):
        paper = published(runs.iloc[0])
        cells = [spread(runs[key]) + (f" *({paper[key]:.2f})*" if key in paper else "") for key in shown]
        rows.append([*(f"{value:g}" if isinstance(value, float) else str(value) for value in values), *cells])
    return rows


def search() -> Rows:
    best = ("icl_rare_two_choice", "icl_01_two_choice", "iwl_rare")
    rows = [["model", "layers", "parameters", "TFLOP a run", *(f"best {_TITLES[key]}" for key in best), "ICL over 0.6"]]
    for (layers, name), runs in _sweeps().of("architecture").runs.groupby(["layers", "architecture"], sort=False):
        costs = f"{runs.parameters.max():,}", f"{runs.flops.max() / 1e12:.2f}"
        learned = f"{(runs.icl_rare_two_choice > 0.6).sum()} of {len(runs)} runs"
        rows.append([name, str(layers), *costs, *(f"{runs[key].max():.2f}" for key in best), learned])
    return rows


def ranks() -> Rows:
    columns = [(0, "icl_band_full"), (0.5, "icl_band_full"), (1, "icl_band_full"), (1, "icl_band_two_choice")]
    rows = [["label ranks", *(f"α = {alpha}: {_TITLES[key]}" for alpha, key in columns)]]
    for (first, last), band in _sweeps().of("ranks").bands.groupby(["first_rank", "last_rank"]):
        rows.append([f"{first:,} to {last:,}", *(spread(band[band.alpha == alpha][key]) for alpha, key in columns)])
    return rows


def fading() -> Rows:
    keys = (
        "icl_rare_two_choice",
        "icl_rare_full",
        "iwl_rare",
        "flipped_two_choice",
        "previous_token",
        "induction",
        "heads_share",
    )
    curve, steps = _sweeps().of("fading").curves.set_index("step"), (500, 1000, 2000, 5000, 15_000, 30_000)
    body = [[f"{step:,}", *(f"{curve[key][step]:z.2f}" for key in keys)] for step in steps]
    return [["step", *map(_TITLES.__getitem__, keys)], *body]


def summary(name: str, which: str = "0", folder: str = "") -> Rows:
    """One of the tables that the sweep prints for a study. ``folder`` holds results that are kept apart."""
    table = SUMMARIES[name][int(which)]((Tables.read(RESULTS / folder) if folder else _sweeps()).of(name))
    return [table.columns, *([f"`{first}`" if "=" in first else first, *cells] for first, *cells in table.rows)]


def lessons(name: str) -> Rows:
    """Without the settings, which are long."""
    return [row[1:] for row in summary(name, folder=name)]


def across_runs() -> Rows:
    runs = _sweeps().runs[~_sweeps().runs.study.isin(list(SUMMARIES))].drop_duplicates("run")
    learned = runs.query("study != 'architecture' and icl_middle_two_choice > 0.6")
    edge = learned.icl_trained_two_choice - learned.icl_middle_two_choice
    return [
        ["figure", "runs", "value"],
        [
            "correlation of the induction score with two-choice ICL",
            f"all {runs.induction.count()} Transformers",
            f"{runs.induction.corr(runs.icl_middle_two_choice):.2f}",
        ],
        [
            "two-choice ICL on trained classes, less that on held-out ones",
            f"the {len(edge)} with ICL over 0.6, outside `architecture`",
            spread(edge),
        ],
    ]


def heads(model: str = "12l") -> Rows:
    survey = read_result(f"attention-{model}")
    rows = [["pattern", "heads that score 0.1 or more", "the best", "its score"]]
    for pattern, found in survey["roles"].items():
        layer, head = map(int, found[0][1:].split("H"))
        rows.append([pattern, str(len(found)), found[0], _cell(survey["scores"][pattern], 2, layer, head)])
    return rows


def ablation(model: str = "12l") -> Rows:
    icl, iwl = read_result(f"attention-{model}")["ablation"].values()
    body = [
        [str(size), _cell(icl, 0, index), _cell(icl, 1, index), _cell(iwl, 0, index)]
        for index, size in enumerate(icl["axes"]["size"])
    ]
    return [["heads ablated", "two-choice ICL", "with random heads instead", "IWL, ten commonest classes"], *body]


def edges(*models: str) -> Rows:
    rows = [
        ["checkpoint", "counterfactual", "edges", "faithfulness", "of a random circuit", "with the circuit removed"]
    ]
    for model in models:
        for counterfactual in ("swap-labels", "swap-images", "swap-class"):
            for path in sorted(RESULTS.glob(f"circuit-{model}-{counterfactual}*.json"), reverse=True):
                found = read_result(path.stem)
                size, total = len(found["edges"]), found["total_edges"]
                flags = counterfactual + (f" --max-edges {found['max_edges']}" if found["max_edges"] else "")
                checks = (_cell(found["faithfulness"], index) for index in range(3))
                rows.append(
                    [selection_tables.MODELS[model], f"`{flags}`", f"{size} of {total:,} ({size / total:.1%})", *checks]
                )
    return rows


def architectures() -> Rows:
    found = read_result("architectures")
    rows = [["model", "what is particular", "refused"]]
    for name, row in found.items():
        rows.append([row["model"], name, ", ".join(row["refused"]) or "nothing"])
    return rows


def paper_run() -> Rows:
    """Eight snapshots at most, ending with the latest."""
    found = long_run.measurements(long_run.RECORD)[1:]
    shown = found[:: -(len(found) // 8 + 1)][::-1]
    rows = [["step", *(f"{row['step']:,}" for row in shown)]]
    for key in (key for key in shown[0] if key.startswith("icl_")):
        name = key.removeprefix("icl_").replace("_", " ")
        name = re.sub(r"(\d+) (\d+)", lambda match: f"{int(match[1]):,} to {int(match[2]):,}", name)
        cells = (f"{row[key]['two_choice']['value']:.2f} / {row[key]['full']['value']:.2f}" for row in shown)
        rows.append([f"ICL, {name}", *cells])
    for key, name in (("iwl_common", "IWL, ten commonest"), ("iwl_rare", "IWL, the rest")):
        rows.append([name, *(f"{row[key]['full']['value']:.2f}" for row in shown)])
    for key in ("previous_token", "induction"):
        rows.append([_TITLES[key], *(f"{row[key]['score']['value']:z.2f} ({row[key]['head']})" for row in shown)])
    return rows


def _card(name: str) -> dict[tuple[str, ...], list[str]]:
    """Its accuracies, by evaluation and ranks."""
    card = (RunFolder.find(name).path / "README.md").read_text(encoding="utf-8")
    return {tuple(row[1:3]): row[3:] for line in card.splitlines() if (row := re.split(r" ?\| ?", line))}


def both_pairs(*names: str) -> Rows:
    rows = [["checkpoint", "two commonest: two-choice", "full output", "two rarest: two-choice", "full output"]]
    for name in names:
        pairs = (_card(name)["ICL, held-out classes", ranks][:2] for ranks in ("1 to 2", "labels 0 and 1"))
        rows.append([f"`{name}`", *(cell for pair in pairs for cell in pair)])
    return rows


def commonest_by_skew() -> Rows:
    bands = _sweeps().of("zipf").bands.query("first_rank == 1")
    rows = [["`alpha`", "ICL, ten commonest labels, two-choice", "full output"]]
    for alpha, runs in bands.groupby("alpha"):
        paper = published(runs.iloc[0])["icl_commonest_pair_two_choice"]
        rows.append([f"{alpha:g}", f"{spread(runs.icl_band_two_choice)} *({paper:.2f})*", spread(runs.icl_band_full)])
    return rows


def checkpoints(*names: str) -> Rows:
    rows = [["checkpoint", "layers", "classes drawn", "recipe", "ICL, two-choice", "ICL, full output", "IWL"]]
    for name in names:
        config, cells = RunFolder.find(name).read_config(), _card(name)
        scores = *cells["ICL, held-out classes", _MIDDLE][:2], cells["IWL", _ENDS[0]][1]
        kinds = "by Zipf's law" if config.alpha else "evenly", "the paper's" if config.joint else "quick"
        if config.joint and config.layers < 12:
            kinds = kinds[0], f"{kinds[1]}, scaled down"
        if config.tie_output:
            kinds = kinds[0], f"{kinds[1]}, with the cure"
        link = f"[`{name}`](checkpoints/{name}/README.md)"
        rows.append([link, str(config.layers), *kinds, *(score.split()[0] for score in scores)])
    return rows


def filled(page: str) -> str:
    functions = globals().copy()
    for module in (selection_tables, conflict_tables, cure_tables, language_tables, paper_tables):
        functions |= vars(module)

    def table(match: re.Match[str]) -> str:
        name, *arguments = match[1].split()
        header, *body = functions[name](*arguments)
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))
        return f"<!-- table: {match[1]} -->\n\n{lines}\n<!-- end -->"

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", table, page, flags=re.S)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
