"""The figure and tables of ``mechicl.attention``."""

from matplotlib.figure import Figure

from mechicl.studies.attention.study import HeadSurvey
from mechicl.studies.shared.heads import ROLE_THRESHOLD, of_head
from mechicl.task.patterns import PATTERNS
from mechicl.text import interval, print_table

_MOST_ROWS = 8


def plot_survey(survey: HeadSurvey) -> Figure:
    maps = {f"{pattern} score": scores.select(measure="score") for pattern, scores in survey.scores.items()}
    maps["OV copying score"] = survey.copying
    heights = [1.3 + 0.2 * len(survey.copying.values)] + ([3.0] if survey.ablation else [])
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    top, *rest = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for ax, (title, result) in zip(top.subplots(1, len(maps)), maps.items(), strict=True):
        result.draw(ax, limit=1.0)
        ax.set_title(title, size=10)
    top.colorbar(ax.collections[0], ax=top.axes)
    for bottom in rest:
        for ax, (task, curve) in zip(bottom.subplots(1, 2), survey.ablation.items(), strict=True):
            curve.draw(ax)
            ax.set(xlabel="heads ablated", ylim=(-0.02, 1.02))
            ax.set_title(f"{task.upper()} without induction heads (ranked), or random ones", size=10)
    return figure


def show_survey(survey: HeadSurvey) -> None:
    for pattern, heads in survey.roles.items():
        print(f"\n{pattern.capitalize()} attention, {PATTERNS[pattern]}.")
        listed = f"; here are the first {_MOST_ROWS}" if len(heads) > _MOST_ROWS else ""
        print(f"Heads that scored {ROLE_THRESHOLD} or more in the search: {len(heads) or 'none'}{listed}.")
        columns, rows = ["head", "attention", "chance", "score [95% interval]"], []
        for head in heads[:_MOST_ROWS]:
            measures = of_head(survey.scores[pattern], head)
            attention, chance, _ = measures.values.tolist()
            rows.append([head, f"{attention:.2f}", f"{chance:.2f}", interval(measures.select(measure="score"))])
            if pattern == "induction":
                rows[-1] += [f"{of_head(survey.copying, head).values:z.2f}", _strongest_writer(survey, head)]
        if rows:
            print_table([*columns, "OV copying", "top K-composition"] if pattern == "induction" else columns, rows)
    if survey.ablation:
        _show_ablation(survey)


def _strongest_writer(survey: HeadSurvey, head: str) -> str:
    writers = survey.composition["k"].select(reader=head).to_frame()
    if writers.empty:
        return ""
    best = writers.loc[writers["value"].idxmax()]
    return f"{best['value']:.2f} from {best['writer']}"


def _show_ablation(survey: HeadSurvey) -> None:
    print("Accuracy with the best induction heads mean-ablated together, beside as many random heads.")
    cells = [(curve, group) for curve in survey.ablation.values() for group in ("ranked", "random")]
    rows = [
        [str(size), *(interval(curve.select(group=group, size=size)) for curve, group in cells)]
        for size in survey.ablation["icl"].axes["size"]
    ]
    print_table(["heads", "ICL, induction", "ICL, random", "IWL, induction", "IWL, random"], rows)
