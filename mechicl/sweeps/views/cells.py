"""Several seeds' values in one cell of a table."""

import pandas as pd


def spread(values: pd.Series) -> str:
    """The mean, and the range if there are several."""
    ends = f" [{values.min():z.2f}, {values.max():z.2f}]" if len(values) > 1 else ""
    return f"{values.mean():z.2f}{ends}"


def seed_by_seed(steps: pd.Series) -> str:
    return " / ".join("never" if pd.isna(step) else f"{step:,.0f}" for step in steps)
