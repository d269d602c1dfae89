"""The table of ``mechicl.patch``."""

from mechicl.text import describe, print_table, print_text
from probes import Result

_MOST_ROWS = 18
_BAR = 24
# The least effect that fills a bar, so that a layer which does next to nothing looks so.
_FULL_BAR = 0.1


def show_patching(result: Result, metric: str, denoise: bool, layer: int | None) -> None:
    frame, raw = result.to_frame(), "unpatched" in result.baselines
    unpatched = float(result.baselines.get("unpatched", 0))
    effect = frame["value"] - unpatched
    shown = frame if len(frame) <= _MOST_ROWS else frame.loc[effect.abs().nlargest(_MOST_ROWS).index]
    if len(shown) < len(frame):
        print(f"\nThe {len(shown)} largest effects of {len(frame):,}; the figure has more, and --json all.")
    rows, largest, positions = [], max(effect.abs().max(), _FULL_BAR), len(result.axes.get("position", ()))
    for index, row in shown.iterrows():
        bar = ("#" if effect[index] > 0 else "-") * round(_BAR * abs(effect[index]) / largest)
        numbers = [f"{row['value']:z.3f}", f"[{row['low']:z.3f}, {row['high']:z.3f}]", "" if raw else bar]
        rows.append([describe(axis, frame[axis][index], positions) for axis in result.axes] + numbers)
    value = metric if raw else "recovered" if denoise else "lost"
    print_table([*result.axes, value, "95% interval", ""], rows, left=len(result.axes))
    source, base = ("clean", "counterfactual") if denoise else ("counterfactual", "clean")
    reading = f"0 means that nothing changes, and 1 that it alone gives the {source} result."
    if raw:
        reading = f"A value of {unpatched:z.2f} means that nothing changes."
    print_text(f"Each row puts one {source} activation into the {base} run. {reading}")
    if layer is not None and not raw and effect.abs().max() < _FULL_BAR / 4:
        print(f"Nothing in layer {layer} carries much alone. Leave --layer out to see which layers do.")
