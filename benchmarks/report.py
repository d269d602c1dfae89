"""A report's size, how far its logits are from PyTorch's, and how long a change takes to show in Chromium.

python -m mechicl.report --checkpoint omniglot-paper-12l
python -m benchmarks.report report.html --checkpoint omniglot-paper-12l
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import median
from typing import Any

import torch
from playwright.sync_api import Page, sync_playwright

import mechicl
from mechicl.model.hooked import HookedModel
from mechicl.task.layout import UNTRAINED, LabelRanks

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
_EPISODES = 16
_REPEATS = 10
# Each slide goes to a new stop, since the page remembers its last runs.
_SLIDE = """() => {
    const slider = document.querySelector("#ranks input");
    slider.value = window.lastStop = (window.lastStop ?? 0) + 1;
    slider.dispatchEvent(new Event("input"));
}"""
_CHANGES = {
    "slider": _SLIDE,
    "head": "(step) => document.querySelectorAll('#heads button')[step].click()",
    "experiment": "(step) => document.querySelectorAll('#experiments button')[step % 5].click()",
    "slider under a patch": f"(step) => step ? ({_SLIDE})() : ['reset', 'patch-on'].map(id => window[id].click())",
    "and a decided lookup": f"(step) => step ? ({_SLIDE})() : window['mend-lookup'].click()",
}
_PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def logit_error(page: Page, model: HookedModel) -> float:
    """The largest, over all labels and some episodes of each band."""
    bands: list[LabelRanks] = [*model.sampler.layout.label_bands(), UNTRAINED]
    errors = []
    for seed, ranks in enumerate(bands):
        tokens = mechicl.sample_episodes(model, "icl", _EPISODES, seed=100 + seed, label_ranks=ranks).tokens
        ours = page.evaluate("(rows) => JSON.stringify(rows.map((row) => mechicl.logits(row)))", tokens.tolist())
        errors.append((torch.tensor(json.loads(ours)) - model.query_logits(tokens)).abs().max().item())
    return max(errors)


def latencies(page: Page) -> dict[str, Any]:
    """Milliseconds from a change until its frame, in CPU time of the page's thread."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")

    def used() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return 1000 * next(each["value"] for each in metrics if each["name"] == "ThreadTime")

    found = {}
    for name, script in _CHANGES.items():
        times = []
        for step in range(_REPEATS):
            began = used()
            page.evaluate(script, step)
            page.evaluate(_PAINTED)
            times.append(used() - began)
        found[name] = {"median": round(median(times)), "most": round(max(times))}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--checkpoint", required=True, help="the page's model")
    args = parser.parse_args()
    model = mechicl.load(args.checkpoint)
    with sync_playwright() as playwright, torch.no_grad():
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        page = browser.new_page(offline=True)
        page.goto(args.page.resolve().as_uri())
        milliseconds = latencies(page)
        page.click("#reset")
        error = logit_error(page, model)
    print(json.dumps({"MB": args.page.stat().st_size / 1e6, "logit_error": error, "milliseconds": milliseconds}))


if __name__ == "__main__":
    main()
