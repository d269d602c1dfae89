"""Where a row of metrics is shown: the terminal, the learning-curve plot and TensorBoard."""

import importlib.util
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mechicl.errors import MechiclError
from mechicl.runs.storage import write_bytes

Row = dict[str, Any]

_CURVES = {
    "icl_middle_two_choice": ("ICL, middle labels, two-choice", "C0", "-"),
    "icl_middle_full": ("ICL, middle labels, full output", "C0", "--"),
    "icl_rare_two_choice": ("ICL, rarest labels, two-choice", "C1", "-"),
    "icl_rare_full": ("ICL, rarest labels, full output", "C1", "--"),
    "icl_01_two_choice": ("ICL, two rarest labels, two-choice", "C4", "-"),
    "iwl_common_full": ("IWL, ten commonest classes", "C2", "-"),
    "iwl_rare_full": ("IWL, other classes", "C2", ":"),
}


def describe(row: Row, steps: int) -> str:
    return (
        f"step {row['step']:>{len(str(steps))}}/{steps}  loss {row['loss']:.2f}  "
        f"ICL on middle labels {row['icl_middle_two_choice']:.2f} (full output {row['icl_middle_full']:.2f})  "
        f"IWL {row['iwl_common_full']:.2f}  {row['seconds']:.0f} s"
    )


def save_curves(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    steps = [row["step"] for row in rows]
    loss.plot(steps, [row["loss"] for row in rows], ".-", color="0.3")
    loss.set(xlabel="step", ylabel="training loss")
    for key, (label, colour, style) in _CURVES.items():
        accuracy.plot(steps, [row[key] for row in rows], style, marker=".", markersize=3, color=colour, label=label)
    accuracy.set(xlabel="step", ylabel="accuracy", ylim=(-0.02, 1.02))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=80)
    write_bytes(path, buffer.getvalue())


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise MechiclError("--tensorboard needs TensorBoard: run pip install tensorboard.")


@contextmanager
def tensorboard_log(folder: Path | None, resumed_at: int) -> Iterator[Callable[[Row], None]]:
    """Yields a function that logs a row. Events that an earlier process logged past its last save are dropped."""
    if folder is None:
        yield lambda row: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), purge_step=resumed_at + 1) as writer:

        def log(row: Row) -> None:
            for key in {key for key, value in row.items() if value is not None} - {"format", "step"}:
                writer.add_scalar(key, row[key], row["step"])
            writer.flush()

        yield log
