"""Forecast against measurement, token by token."""

from matplotlib.figure import Figure

from mechicl.studies.copying.study import Study


def plot_forecasts(studies: dict[str, Study]) -> Figure:
    """A panel for each model."""
    figure = Figure(figsize=(0.6 + 3.2 * len(studies), 3.8), layout="constrained")
    for ax, (name, study) in zip(
        figure.subplots(1, len(studies), sharey=True, squeeze=False)[0], studies.items(), strict=True
    ):
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        ax.scatter(*([row[key] for row in study["sample"]] for key in ("forecast", "full")), s=12, alpha=0.5)
        found = study["correlations"]["forecast"]
        ax.set_title(
            name[-36:] + (f"\nrank correlation {found['value']:.2f}" if found else ""), size=10, parse_math=False
        )
        ax.set(xlabel="forecast", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    figure.axes[0].set_ylabel("measured full-output accuracy")
    return figure
