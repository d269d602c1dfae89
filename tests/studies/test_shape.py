"""What all studies share: their tables, their JSON, their runner, their scoring and their checks."""

import json
import sys
from dataclasses import dataclass
from types import ModuleType

import pytest
import torch
from matplotlib.figure import Figure

import mechicl
import probes
from mechicl import Estimate, MechiclError, Study, Table
from mechicl.cli.checkpoint import figure_path
from mechicl.cli.command import Parser
from mechicl.cli.commands import COMMANDS
from mechicl.cli.runner import present
from mechicl.progress import say
from mechicl.studies.shape import plain
from mechicl.studies.shared.scoring import BATCH, score_episodes
from mechicl.task.evaluations import score

AWKWARD = ":dog: [bold]\x1b[2J\x9b\n<b>|*$"
SPELT_OUT = r":dog: [bold]\x1b[2J\x9b\n<b>|*$"


@dataclass(frozen=True)
class Toss(Study):
    """A newcomer's study, which needs no checkpoint."""

    coin: str
    heads: Estimate

    def tables(self):
        cells = {(self.coin, "heads"): self.heads, (self.coin, "tosses"): 1000, ("other", "heads"): None}
        return {"tosses": Table.of(f"Of {self.coin}.", ["coin", "measure"], cells, specs={"tosses": ",.0f"})}

    def figure(self):
        figure = Figure(figsize=(1, 1))
        figure.text(0, 0, "heads")
        return figure


@pytest.fixture
def toss(monkeypatch):
    def main(argv):
        parser = Parser("toss", "Toss a coin.")
        parser.add_argument("--coin", default="penny")
        parser.add_argument("--out", type=figure_path, default="toss.png")
        args = parser.parse_args(argv)
        say(f"Tossing {args.coin}")
        present(Toss(args.coin, Estimate(0.5, 0.4, 0.6)), args, f"{args.coin}:")

    module = ModuleType("toss_command")
    module.main = main
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(COMMANDS, "toss", module.__name__)


def test_one_line_makes_a_command_of_a_study(toss, call, tmp_path):
    status, out, _ = call("toss")
    assert status == 0 and "penny 0.50 [0.40, 0.60] 1,000" in " ".join(out.split())
    found = json.loads(call("toss", "--json")[1])
    assert (tmp_path / found["figure"]).read_bytes().startswith(b"\x89PNG")
    assert found["heads"] == {"value": 0.5, "low": 0.4, "high": 0.6}
    assert found["tables"]["tosses"] == [
        {"coin": "penny", "measure": "heads", "value": 0.5, "low": 0.4, "high": 0.6},
        {"coin": "penny", "measure": "tosses", "value": 1000, "low": None, "high": None},
    ]


@pytest.mark.parametrize("trouble", [OSError("No space left"), RuntimeError("No such font"), KeyboardInterrupt()])
def test_a_study_outlives_its_figure(toss, call, monkeypatch, trouble):
    def fail(*args, **kwargs):
        raise trouble

    monkeypatch.setattr(Figure, "savefig", fail)
    status, out, err = call("toss")
    assert status != 0 and "0.50 [0.40, 0.60]" in out and "Saved" not in out and str(trouble) in err
    found = json.loads(call("toss", "--json")[1])
    assert found["heads"]["value"] == 0.5 and found["figure"] is None


def test_a_user_s_text_stays_text_in_the_terminal(toss, call):
    _, out, err = call("toss", "--coin", AWKWARD)
    assert out.count(SPELT_OUT) == 3
    refusal = call("evaluate", "--checkpoint", AWKWARD)[2]
    for text in (out, err, refusal):
        assert r":dog: [bold]\x1b[2J\x9b" in text and not {"\x1b", "\x9b"} & set(text)


def test_and_in_markdown_and_html():
    table = Toss("<b>|*a*[x](y)", Estimate(0.5, 0.4, 0.6)).tables()["tosses"]
    assert table.to_markdown().splitlines()[-1] == r"| \<b>\|\*a\*[x\](y) | 0.50 [0.40, 0.60] | 1,000 |"
    assert "<td>&lt;b&gt;|*a*[x](y)</td>" in table.to_html() and "<b>" not in table._repr_html_()


def test_a_probe_s_frame_is_a_table(model):
    episodes = mechicl.sample_episodes(model, "icl", 4)
    result = mechicl.head_scores(model, episodes, "induction").select(measure="score")
    table = Table("", result.to_frame(), across="head")
    assert table.columns == ["layer", *map(str, range(model.cfg.n_heads))] and len(table.rows) == 3
    assert table.rows[2][1 + 5] == f"{Estimate.of(result.select(layer=2, head=5))}"


@pytest.mark.parametrize("edits", [[], [("blocks.1.attn.hook_z", torch.zeros_like)]])
@torch.no_grad()
def test_scoring_in_batches_is_scoring_at_once(model, edits):
    episodes = mechicl.sample_episodes(model, "icl", BATCH + 3, label_ranks=(1, 4))
    # These labels then win some of the episodes.
    model.b_U[episodes.labels.unique()] += 2
    logits = probes.last_logits(model, episodes.tokens, edits)
    expected = score(logits, episodes, labels_per_class=2)
    scored = score_episodes(model, episodes, edits)
    assert 0 < scored.full.mean() < 1 and scored.answer.equal(logits.argmax(dim=1))
    assert scored.two_choice.bool().equal(expected.two_choice) and scored.outside.equal(expected.outside)
    assert scored.recalled(labels_per_class=2).bool().equal(expected.full)
    right, wrong = logits.gather(1, episodes.answers).T
    torch.testing.assert_close(scored.logit_diff, right - wrong)
    torch.testing.assert_close(scored.margin, right - logits.scatter(1, episodes.answers, -torch.inf).amax(dim=1))


COUNTS = {
    "measure_accuracy": ["episodes", "seed"],
    "study_circuit": ["episodes", "seed"],
    "study_conflict": ["episodes", "seed"],
    "explain_failure": ["episodes", "seed"],
    "check_forecast": ["labels", "episodes", "seed"],
    "trace_training": ["episodes", "seed"],
    "measure_repairs": ["episodes", "seed"],
    "forecast_selection": ["seed"],
    "repair_model": ["seed"],
}


@pytest.mark.parametrize("function", COUNTS)
def test_a_count_or_a_seed_that_is_none_is_named(model, unchecked, function):
    first = model.cfg.model_name if function == "trace_training" else model
    episodes = mechicl.sample_episodes(model, "icl", 2)
    for name in COUNTS[function]:
        out_of_range = [] if name == "seed" else [0, -1, 10**12]
        for bad in (episodes, episodes[0], episodes.tokens, None, "8", 8.0, True, *out_of_range):
            with pytest.raises(MechiclError, match=rf"^{name}\b.*give a"):
                getattr(mechicl, function)(first, **{name: bad})


def test_other_mistaken_arguments_are_named(model, unchecked):
    for mistake, message in [
        (lambda: mechicl.verdict(model), "what explain_failure returned"),
        (lambda: mechicl.plot([]), "give a study"),
        (lambda: mechicl.measure_repairs(model, retrained=[model]), "give a dict"),
        (lambda: mechicl.trace_training(model), "names no checkpoint"),
    ]:
        with pytest.raises(MechiclError, match=message):
            mistake()


def test_a_table_s_cells_are_nested_in_json():
    cells = {(0.5, "full"): Estimate(0.2, 0.1, 0.3), (0.5, "outside"): 0.7, (1, "full"): None}
    assert plain(cells) == {
        "0.5": {"full": {"value": 0.2, "low": 0.1, "high": 0.3}, "outside": 0.7},
        "1": {"full": None},
    }
