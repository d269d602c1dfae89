"""An explanation as tables of text, which the terminal, the report and the notebooks all show."""

from dataclasses import dataclass

from mechicl.failure.interventions import HYPOTHESES
from mechicl.failure.study import Explanation
from mechicl.failure.winners import VOTERS


@dataclass(frozen=True)
class Table:
    caption: str
    columns: list[str]
    rows: list[list[str]]


def explanation_tables(explanation: Explanation) -> list[Table]:
    findings = explanation.findings
    lost = [(finding.band, finding.winners) for finding in findings if finding.winners]
    failing = [finding for finding in findings if finding.effects]
    tables = [
        Table(
            "Accuracy by the frequency rank of the two labels; 1 is the commonest.",
            ["label ranks", "two-choice", "full output", "outside the context"],
            [[each.band, f"{each.two_choice}", f"{each.full}", f"{each.outside}"] for each in findings],
        ),
        Table(
            "What the right label's logit is made of. The last column shows the label with images of its own class.",
            ["label ranks", "logit", "from induction heads", "from MLPs", "from MLPs, own class"],
            [
                [
                    each.band,
                    *(f"{each.right_label[voter]:z.1f}" for voter in ("total", "induction heads", "MLPs")),
                    f"{each.own_class['MLPs']:z.1f}",
                ]
                for each in findings
            ],
        ),
        Table(
            "The outside labels that win. Likeness is a percentile among trained classes and labels: of the winner's "
            "class to the query image, and of its output weights to the right label's. After the slash is the same "
            "with the winners shuffled among the episodes.",
            ["label ranks", "episodes", "winner's rank (quartiles)", "image likeness", "label likeness"],
            [
                [
                    band,
                    str(won.episodes),
                    " / ".join(f"{rank:,}" for rank in won.ranks),
                    *(f"{won.likeness[kind]} / {won.shuffled_likeness[kind].value:.2f}" for kind in ("image", "label")),
                ]
                for band, won in lost
            ],
        ),
        Table(
            "The winner's logit less the right label's in those episodes, split exactly.",
            ["label ranks", "margin", *VOTERS],
            [
                [band, f"{won.margin['total']:z.1f}", *(f"{won.margin[voter].value:z.1f}" for voter in VOTERS)]
                for band, won in lost
            ],
        ),
        Table(
            "The share of the gap between the two scorings that each intervention removes, and then its control's. "
            "It can pass 1, as an intervention may also put the two labels in the right order. The verdict names "
            "an explanation whose share is 0.2 or more, if the intervals of the share and of its excess over the "
            "control both lie above zero.",
            ["explanation", *(each.band for each in failing)],
            [
                [test.name, *(f"{effect.removed} / {effect.control.value:z.2f}" for effect in effects)]
                for test in HYPOTHESES
                if (effects := [each.effects[test.name] for each in failing])
            ],
        ),
    ]
    return [table for table in tables if table.rows]


def methods() -> list[str]:
    return [f"{test.name.capitalize()}: {test.intervention}. Control: {test.control}." for test in HYPOTHESES]
