"""What a probe found on a task of text, as tables and a figure."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mechicl.studies.shape import Study
from mechicl.studies.table import Table
from probes import Circuit, Result

_MOST_ROWS = 18


@dataclass(frozen=True)
class TaskStudy(Study):
    """With ``within``, the table has the largest few values for each label of that axis."""

    result: Result
    caption: str = field(repr=False)
    remarks: list[str] = field(default_factory=list, repr=False)
    within: str | None = field(default=None, repr=False)

    def tables(self) -> dict[str, Table]:
        frame = self.result.to_frame()
        caption = f"{self.caption} Each value has a 95% interval."
        if len(frame) > _MOST_ROWS:
            caption += f" These are the largest of {len(frame):,}; --json has all."
            if self.within:
                each = max(1, _MOST_ROWS // len(self.result.axes[self.within]))
                frame = pd.concat(rows.nlargest(each, "value") for _, rows in frame.groupby(self.within, sort=False))
            else:
                effects = (frame["value"] - float(self.result.baselines.get("unpatched", 0))).abs()
                frame = frame.loc[effects.nlargest(_MOST_ROWS).index]
        return {"values": Table(caption, frame, heading=self.result.quantity, spec="z.3f")}

    def summary(self) -> list[str]:
        return self.remarks

    def figure(self) -> Figure:
        return self.result.plot()


@dataclass(frozen=True)
class TaskCircuit(Study):
    """``curve`` is the faithfulness of circuits of other sizes from the same search."""

    circuit: Circuit
    curve: Result

    def tables(self) -> dict[str, Table]:
        assert self.circuit.tests is not None
        caption = f"{self.curve.quantity.capitalize()}, by size: 0 with no edges, and 1 with all."
        controls = "The circuit's faithfulness, beside a random one of its size and the model without it."
        return {
            "sizes": Table(caption, self.curve.to_frame(), across="measure"),
            "controls": Table(controls, self.circuit.tests.faithfulness.to_frame(), heading="faithfulness"),
        }

    def summary(self) -> list[str]:
        assert self.circuit.tests is not None
        said = [f"The circuit has {self.circuit.size:,} of {int(self.circuit.graph.exists.sum()):,} edges."]
        if self.circuit.stable is not None:
            said.append(f"All four searches found {int(self.circuit.stable.sum()):,} of them.")
        return [" ".join(said), self.circuit.tests.verdict]

    def measurements(self) -> dict[str, Any]:
        edges = [edge._asdict() for edge in self.circuit.graph.edges(self.circuit.mask)]
        return {"edges": edges, "tests": self.circuit.tests, "overlap": self.circuit.overlap, "curve": self.curve}

    def figure(self) -> Figure:
        return self.circuit.plot()
