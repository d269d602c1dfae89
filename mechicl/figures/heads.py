"""The figure of ``mechicl.attention``."""

from matplotlib.figure import Figure

from mechicl.analysis.survey import HeadSurvey
from probes.plots import draw_curves, draw_heatmap


def plot_survey(survey: HeadSurvey) -> Figure:
    maps = {f"{pattern} score": scores.select(measure="score") for pattern, scores in survey.scores.items()}
    maps["OV copying score"] = survey.copying
    heights = [1.3 + 0.2 * len(survey.copying.values)] + [3.0] * bool(survey.ablation)
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    top, *rest = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for ax, (title, result) in zip(top.subplots(1, len(maps)), maps.items(), strict=True):
        draw_heatmap(ax, result, limit=1.0, colour_bar=False)
        ax.set_title(title, size=10)
    top.colorbar(ax.collections[0], ax=top.axes)
    for bottom in rest:
        for ax, (task, curve) in zip(bottom.subplots(1, 2), survey.ablation.items(), strict=True):
            draw_curves(ax, curve)
            ax.set(xlabel="heads ablated", ylim=(-0.02, 1.02))
            ax.set_title(f"{task.upper()} without induction heads (ranked), or random ones", size=10)
    return figure
