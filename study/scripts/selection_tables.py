"""The docs' tables of the selection failure. One model's are the commands' own, and those here compare several."""

from mechicl import Explanation, ForecastCheck, History, Repairs
from mechicl.studies.failure import tables
from mechicl.studies.failure.verdict import counts, sole_cause
from mechicl.studies.history.snapshots import rival_key
from mechicl.studies.shared.keys import Factor, Method, Role, Source, Sum, label_of
from mechicl.text import Table
from study.scripts.results import Rows, read_as

_COMMONEST, _MIDDLE, _RAREST = "1 to 10", "800 to 1,200", "12,701 to 12,800"
MODELS = {
    "paper-12l": "`omniglot-paper-12l`",
    "paper-12l-first": "its run at step 245,000, measured first",
    "paper-28": "`omniglot-paper-28`",
    "paper-seed-1": "its recipe, seed 1",
    "ranking-1": "its recipe, ranking 1",
    "ranking-2": "its recipe, ranking 2",
    "tied": "`omniglot-tied`",
    "repaired": "`omniglot-paper-28`, repaired",
    "2l": "`omniglot-zipf-2l`",
    "12l": "`omniglot-zipf`",
    "independent": "quick, independent output weights",
    "attention-only": "attention only, 3 layers, 4 pairs",
    "narrow": "4 layers, narrow MLPs, 6 pairs",
    "even-0": "α = 0, 1,600 classes",
}


def rows_of(table: Table, *only: str) -> Rows:
    """With ``only``, the rows whose first cells are one of those, joined by colons and with _ for a space."""
    chosen = [key.replace("_", " ").split(":") for key in only] or [[]]
    kept = [row for row in table.rows if any(row[: len(key)] == key for key in chosen)]
    return [table.columns, *([cell.replace("*", "\\*") for cell in row] for row in kept)]


def explain(table: str, model: str, *only: str) -> Rows:
    return rows_of(getattr(tables, table)(read_as(Explanation, f"explain-{model}")), *only)


def repairs(model: str, *only: str) -> Rows:
    return [row[:-1] for row in rows_of(tables.repairs_table(read_as(Repairs, f"repair-{model}")), *only)]


def gradients(model: str) -> Rows:
    return rows_of(tables.gradients_table(read_as(History, f"training-{model}"), only=Sum.COPY))


def forecasts(*models: str) -> Rows:
    rows = [["model", "Spearman, forecast", "Spearman, baseline", "difference", "mean error, forecast", "baseline"]]
    for model in models:
        found = read_as(ForecastCheck, f"forecast-{model}")
        correlations = (f"{each}" for each in (found.forecast_spearman, found.baseline_spearman, found.advantage))
        rows.append([MODELS[model], *correlations, f"{found.forecast_error:.2f}", f"{found.baseline_error:.2f}"])
    return rows


def exposures(*models: str) -> Rows:
    rows = [["run", "copied", "recalled", "distractor", "copied early", "variance explained", "control"]]
    for model in models:
        found = read_as(History, f"training-{model}").lessons
        assert found is not None
        slopes = (f"{each}" for each in (*found.worth["after"].values(), found.worth["before"][Role.COPIED]))
        rows.append([MODELS[model], *slopes, f"{found.explained:.2f}", f"{found.control:.2f}"])
    return rows


def decline(*models: str) -> Rows:
    columns = {"full": ("full-output ICL", 2), Sum.COPY: ("copied logit", 1), Factor.ALIGNMENT: ("alignment", 2)}
    columns |= {Factor.BEST_RIVAL: ("best rival", 1), rival_key(Source.MLPS): ("of which from MLPs", 1)}
    rows = [["seed", "steps", *(title for title, _ in columns.values()), "margin lost", "of which to the rival"]]
    for model in models:
        found = read_as(History, f"training-{model}")
        lost = found.declines[_MIDDLE]
        ends = [each for each in found.snapshots if each.step == lost.best] + found.snapshots[-1:]
        changes = (
            " → ".join(f"{each.bands[_MIDDLE][key]:z.{digits}f}" for each in ends)
            for key, (_, digits) in columns.items()
        )
        parts = (f"{lost.parts[key]:z.1f}" for key in (Sum.TOTAL, Factor.BEST_RIVAL))
        rows.append([model[-1], " → ".join(f"{each.step:,}" for each in ends), *changes, *parts])
    return rows


def recipes(*models: str) -> Rows:
    parts_of = (f"{band}: largest parts" for band in ("commonest", "rarest"))
    rows = [["model", "full output: commonest, middle, rarest", *parts_of, "sole causes"]]
    for model in models:
        found = {each.band: each for each in read_as(Explanation, f"explain-{model}").findings}
        row = [MODELS[model], ", ".join(f"{found[band].full.value:.2f}" for band in (_COMMONEST, _MIDDLE, _RAREST))]
        for band in (_COMMONEST, _RAREST):
            *parts, total = ((part.value, label_of(key)) for key, part in found[band].shortfall.items())
            largest = ", ".join(f"{name} {value:.1f}" for value, name in sorted(parts, reverse=True)[:3])
            row.append(f"{largest} (total {total[0]:z.1f})")
        sole = (f"{band}: {label_of(cause)}" for band, each in found.items() if (cause := sole_cause(each)))
        rows.append([*row, "; ".join(sole) or "none"])
    return rows


def commonest(*models: str) -> Rows:
    rows = [["model", "two-choice", "full output", "alignment", "at middle ranks", "interventions that count"]]
    for model in models:
        found = {each.band: each for each in read_as(Explanation, f"explain-{model}").findings}
        own, alignments = found[_COMMONEST], (found[band].factors[Factor.ALIGNMENT] for band in (_COMMONEST, _MIDDLE))
        counted = "; ".join(label_of(cause) for cause, effect in own.effects.items() if counts(effect)) or "none"
        rows.append([MODELS[model], *map(format, (own.two_choice, own.full, *alignments)), counted])
    return rows


def rewrites(*models: str) -> Rows:
    rows = [["model", "classes spared", "full-output ICL", "gap closed", "IWL", "by the best bonus within 0.05 of IWL"]]
    for model in models:
        found = read_as(Repairs, f"repair-{model}")
        before, after = found.unrepaired, found.rewritten
        assert after is not None
        icl, iwl = (
            f"{old.value:.2f} → {new.value:.2f}" for old, new in ((before.icl, after.icl), (before.iwl, after.iwl))
        )
        ours, theirs = (f"{found.gap_closed(point):.0%}" for point in (after, found.best_within_budget(Method.BONUS)))
        rows.append([MODELS[model], str(found.spared), icl, ours, iwl, theirs])
    return rows
