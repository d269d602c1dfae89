"""Record runs of the paper's protocol in docs/results/ladder, without their weights, each as far as it came."""

import argparse
from dataclasses import replace
from pathlib import Path

from mechicl.runs.folder import RunFolder
from scripts.tables import RESULTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    for run in map(RunFolder.find, parser.parse_args().runs):
        record, rows = RunFolder(RESULTS / "ladder" / run.path.name), run.read_metrics()
        record.path.mkdir(parents=True, exist_ok=True)
        record.write_config(replace(run.read_config(), data="omniglot", steps=rows[-1]["step"], snapshots=0))
        record.write_metrics(rows)


if __name__ == "__main__":
    main()
