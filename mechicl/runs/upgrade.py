"""From what earlier releases stored to today's forms. No other module knows an old name or layout.

Nothing here rewrites a file: readers pass what they read through these functions.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights
from mechicl.progress import say
from mechicl.runs.storage import read_json, read_some
from mechicl.runs.version import METRICS_FORMAT, check_format
from mechicl.shipped import SHIPPED, shipped_names
from mechicl.task.images.characters import DATA_FORMAT
from mechicl.task.images.reading import Reading

if TYPE_CHECKING:
    import pandas as pd


def _icl_under(labels: str) -> dict[str, str]:
    return {f"icl_{scoring}": f"icl_{labels}_{scoring}" for scoring in ("two_choice", "full", "outside")}


# In format 1, icl_SCORING meant other labels from file to file.
_IN_ROWS = _icl_under("middle")
_IN_BANDS = _icl_under("band")
_IN_TABLES = _icl_under("rare") | {"iwl_common": "iwl_common_full", "iwl_rare": "iwl_rare_full"}

_READINGS = {
    1: Reading(1, (".png",), ink="dark", whole_paths=True, stretch=False, drop_copies=False),
    2: Reading(2, (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp"), stretch=False, drop_copies=False),
    DATA_FORMAT: Reading(),
}


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items()}


def metrics_rows(rows: list[dict[str, Any]], path: Path) -> list[dict[str, Any]]:
    """Of ``metrics.jsonl``, or of a state, whose rows did not give their version in format 1."""
    upgraded = []
    for row in rows:
        version = row.get("format", 1)
        check_format(version, path, METRICS_FORMAT)
        values = _renamed(row, _IN_ROWS) if version == 1 else dict(row)
        values.pop("format", None)
        upgraded.append({"format": METRICS_FORMAT} | values)
    return upgraded


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a sweep's run."""
    if stored["format"] == METRICS_FORMAT:
        return stored
    metrics = _renamed(stored["metrics"], _IN_ROWS)
    bands = [_renamed(band, _IN_BANDS) for band in stored["bands"]]
    return stored | {"format": METRICS_FORMAT, "metrics": metrics, "bands": bands}


def table(name: str, rows: "pd.DataFrame") -> "pd.DataFrame":
    """A sweep's ``runs``, ``curves`` or ``bands``. Where a column stood under two names, the old one is the fuller."""
    if (rows.format == METRICS_FORMAT).all():
        return rows
    names = {old: new for old, new in (_IN_BANDS if name == "bands" else _IN_TABLES).items() if old in rows}
    rows = rows.drop(columns=list(names.values()), errors="ignore").rename(columns=names)
    return rows.assign(format=METRICS_FORMAT)


def functions(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What a run records of its Python functions. ``callbacks`` once mapped each name to a digest of its code."""
    return {**stored, "callbacks": list(stored.get("callbacks", ()))}


def data_format(run: Path) -> int:
    """Where the images do not record it: format 1 had no ``ink`` setting, and a borrower reads as its lender."""
    stored = read_json(run / "config.json")
    if recorded := read_some(run / str(stored.get("images")), "counts")[1].get("data_format"):
        return int(recorded)
    if "ink" not in stored["config"]:
        return 1
    name = stored["config"]["encoder"]
    lender = SHIPPED / name if name in shipped_names() else Path(name)
    return data_format(lender) if name and (lender / "config.json").is_file() else 2


def data_formats_of_characters(notes: Mapping[str, Any]) -> tuple[int, ...]:
    """Those in which a sweep's stored characters may have been read, the likeliest first."""
    return (notes["data_format"],) if "data_format" in notes else (2, 1)


def reading(stored_format: int) -> Reading:
    """The rules that give a stored run the classes that it has."""
    if stored_format not in _READINGS:
        raise MechiclError(f"This run read its images in data format {stored_format}, a newer one: upgrade mechicl.")
    return replace(_READINGS[stored_format], refuse_split_classes=False)


def has_other_encoder(notes: Mapping[str, Any], stored: Weights, of_images: Weights) -> bool:
    """A state without a digest of its images still holds the encoder that they were made with."""
    return "images" not in notes and not all(value.equal(of_images[name]) for name, value in stored.items())


def sweep_configs(
    sweep: Path, configs: Sequence[Config], given: Sequence[Collection[str]], folder_of: Callable[[Config], Path]
) -> list[Config]:
    """The settings under which a stored sweep goes on, so that it never pools runs that were trained differently.

    ``given`` names, for each run, the settings that are not defaults.
    """
    # The paper's presets once had --precision auto.
    earlier = [
        config if "precision" in names else replace(config, precision="auto")
        for config, names in zip(configs, given, strict=True)
    ]
    if any(old != new and folder_of(old).exists() for old, new in zip(earlier, configs, strict=True)):
        say(f"{sweep} began with --precision auto, and keeps it. For fp32, give that flag and another --out.")
        configs = earlier
    _require_one_initialisation(sweep, [folder_of(config) for config in configs if config.init == "paper"])
    return list(configs)


def _require_one_initialisation(sweep: Path, planned: list[Path]) -> None:
    """The first release drew the weights of ``--init paper`` too wide. Its runs may finish, but none may join them."""
    old = [path.parent for path in sweep.glob("runs/*/config.json") if _drawn_too_wide(path)]
    begun = {run for run in old if (run / "state.safetensors").exists() or (run / "summary.json").exists()}
    if old and not begun.issuperset(planned):
        raise MechiclError(
            f"{sweep} holds runs from the first release, whose --init paper drew other initial weights, and new "
            "runs would be pooled with them: give another --out. --plot-only still shows the stored ones."
        )


def _drawn_too_wide(config_file: Path) -> bool:
    """The setting ``norm_episodes`` came with the corrected initial weights."""
    settings = read_json(config_file).get("config", {})
    return settings.get("init") == "paper" and "norm_episodes" not in settings
