"""What an episode shows where."""

import pandas as pd
from jaxtyping import Int
from torch import Tensor

from probes import Result


def first_showings(context: Int[Tensor, "n pair"]) -> Int[Tensor, "n pair"]:
    """For each pair, the first that has its label. Equal labels thus get equal stand-ins."""
    return (context[:, :, None] == context[:, None]).int().argmax(dim=2)


def named_positions(result: Result) -> pd.DataFrame:
    """A probe's frame, in which a position also says what stands there, as in ``3 label``."""
    frame = result.to_frame()
    if "position" not in result.axes:
        return frame
    last = len(result.axes["position"]) - 1

    def name(position: object) -> str:
        if not isinstance(position, int):
            return str(position)
        return f"{position} {'query' if position == last else 'label' if position % 2 else 'image'}"

    return frame.assign(position=frame["position"].map(name))
