"""What the figures of an explanation amount to, in words."""

from mechicl.studies.failure.effects import Effect
from mechicl.studies.failure.findings import LEAST_EPISODES, LEAST_GAP, LEAST_ICL, Finding, has_icl
from mechicl.studies.failure.interventions import HYPOTHESES
from mechicl.studies.failure.names import Cause, Sum

_LEAST_SHARE = 0.2
_LEAST_ORDER = 0.05
_MOST_COST = 0.5
_CLEAR_ICL = 0.7
_CLEAR_GAP = 0.25
"""ICL is never said to be absent at this accuracy, nor the failure where its interval reaches this gap."""
_NEED_NO_REFERENCE = [
    test.name for test in HYPOTHESES if not test.factors and test.name != Cause.MISALIGNMENT_AND_SUPPRESSION
]


def counts(effect: Effect) -> bool:
    """It removes a fifth of the gap. And it beats its flat bonus, or else keeps most of IWL and mends the order of the
    two labels, which no bonus does."""
    mends = effect.order.low > 0 and effect.order.value >= _LEAST_ORDER and effect.iwl_cost < _MOST_COST
    return effect.removed.value >= _LEAST_SHARE and effect.removed.low > 0 and (effect.net.low > 0 or mends)


def sole_cause(finding: Finding) -> str | None:
    """The explanation that the split of the margin predicts, if its intervention bears that out.

    Any help to the right label removes some of a gap, whatever made it, and a flat bonus is often free. But a bonus
    says nothing of where the margin was lost, or how much. Here one factor must carry twice as much of the shortfall as
    any other, and restoring that factor alone, by a dose that is not fitted, must bring back about that much.
    """
    parts = {name: part.value for name, part in finding.shortfall.items() if name != Sum.TOTAL}
    if not parts or finding.shortfall[Sum.TOTAL].low <= 0:
        return None
    first, second = sorted(parts, key=lambda name: -parts[name])[:2]
    name = next((test.name for test in HYPOTHESES if first in test.factors and test.name in finding.effects), None)
    if name is None or parts[first] < 2 * parts[second]:
        return None
    effect = finding.effects[name]
    predicted = min(parts[first], finding.shortfall[Sum.TOTAL].value)
    borne_out = predicted / 2 <= effect.margin.value <= 2 * parts[first]
    return name if borne_out and effect.removed.value >= _LEAST_SHARE and effect.removed.low > 0 else None


def causes(finding: Finding) -> list[str]:
    """The sole cause, if there is one. Otherwise every explanation whose intervention counts, strongest first."""
    return [sole] if (sole := sole_cause(finding)) else _supported(finding)


def _supported(finding: Finding) -> list[str]:
    found = [
        name
        for name, effect in finding.effects.items()
        if name != Cause.MISALIGNMENT_AND_SUPPRESSION and counts(effect)
    ]
    return sorted(found, key=lambda name: -finding.effects[name].removed.value)


def judge(findings: list[Finding], episodes: int, reference_band: str, induction_heads: list[str]) -> list[str]:
    *trained, unseen = findings
    if episodes < LEAST_EPISODES:
        return [f"There are too few episodes to tell anything: use {LEAST_EPISODES} or more, and better 512."]
    if not any(has_icl(finding.two_choice) for finding in trained):
        best = max((finding.two_choice for finding in trained), key=lambda estimate: estimate.value)
        if best.value >= _CLEAR_ICL:
            return [f"There are too few episodes to tell if it learns in context (two-choice accuracy {best})."]
        return [
            f"This model shows no in-context learning (two-choice accuracy {best} at best), "
            "so there is no selection failure to explain."
        ]
    widest = max(finding.gap.value for finding in trained if finding.two_choice.value >= LEAST_ICL)
    if widest < LEAST_GAP and all(_lacks_icl(finding) or _lacks_gap(finding) for finding in trained):
        return [
            f"This model shows no selection failure: on trained labels its two scorings differ by {widest:.2f} at "
            f"most. Labels that it never trained on get {unseen.two_choice.value:.2f} by two-choice and "
            f"{unseen.full.value:.2f} by full output."
        ]
    lines = [f"Labels {_named(finding)}: {_judge_band(finding)}" for finding in findings]
    if any(finding.effects and Cause.MISALIGNMENT_AND_SUPPRESSION not in finding.effects for finding in findings):
        lines.append("This model has no MLPs, so suppression and overwriting by them were not tested.")
    if not induction_heads:
        lines.append(
            "No head scores as an induction head, so the tests of the match and of weak heads changed nothing."
        )
    elif next(finding for finding in findings if finding.band == reference_band).effects:
        lines.append(
            f"Ranks {reference_band} fail too. Shortfalls are measured against them, so only these tests can see a "
            f"fault that all ranks share: {', '.join(_NEED_NO_REFERENCE)}."
        )
    return lines


def unexplained(findings: list[Finding]) -> list[str]:
    """For each failing band, the share of its gap that its best-supported intervention leaves, if a fifth or more."""
    lines = []
    for finding in findings:
        best = max((finding.effects[name].removed.value for name in causes(finding)), default=0)
        if finding.effects and best <= 1 - _LEAST_SHARE:
            lines.append(f"Labels {_named(finding)}: {1 - best:.0%} of a gap of {finding.gap.value:.2f}.")
    return lines


def _lacks_icl(finding: Finding) -> bool:
    return finding.two_choice.value < LEAST_ICL


def _lacks_gap(finding: Finding) -> bool:
    return finding.gap.value < LEAST_GAP and finding.gap.high < _CLEAR_GAP


def _named(finding: Finding) -> str:
    return f"of rank {finding.band}" if finding.band[0].isdigit() else finding.band


def _judge_band(finding: Finding) -> str:
    if _lacks_icl(finding):
        return (
            f"next to no in-context answer to select (two-choice {finding.two_choice.value:.2f}), and "
            f"{finding.outside.value:.0%} of the answers are outside the context."
        )
    if _lacks_gap(finding):
        return f"no failure (a gap of {finding.gap.value:.2f})."
    if not finding.effects:
        return f"too few episodes to tell (two-choice {finding.two_choice}, and a gap of {finding.gap}): use more."
    gap = f"a gap of {finding.gap.value:.2f}."
    names = causes(finding)
    if sole := sole_cause(finding):
        effect = finding.effects[sole]
        claim = next(test.claim for test in HYPOTHESES if test.name == sole)
        return (
            f"{gap} One cause, {sole}: {claim}. The right label's margin over its best rival is "
            f"{finding.shortfall[Sum.TOTAL].value:.1f} logits short. Undoing that cause brings back "
            f"{effect.margin.value:.1f}, as the decomposition predicts, and closes {effect.removed.value:.0%} of the "
            f"gap. A bonus to the context's logits, at the same cost in IWL, closes {effect.control.value:.0%}."
        )
    found = "No one step of the copy is to blame."
    for name in names:
        effect = finding.effects[name]
        found += (
            f" The intervention for {name} closes {effect.removed.value:.0%} of the gap, and a bonus to the "
            f"context's logits at the same cost in IWL closes {effect.control.value:.0%}."
        )
    if unsure := [name for name in names if finding.effects[name].net.low <= 0]:
        found += f" Counted only for raising two-choice accuracy, which no bonus can: {', '.join(unsure)}."
    found = found if names else "No tested intervention does better than a flat bonus to the context's logits."
    return f"{gap} {found}{_largest(finding)}"


def _largest(finding: Finding) -> str:
    parts = {name: part.value for name, part in finding.shortfall.items() if name != Sum.TOTAL and part.low > 0}
    if finding.shortfall[Sum.TOTAL].low <= 0 or not parts:
        return ""
    largest = sorted(parts, key=lambda name: -parts[name])[:3]
    total = finding.shortfall[Sum.TOTAL].value
    named = ", ".join(f"{name} {parts[name]:.1f}" for name in largest)
    offset = ", which other factors partly offset" if sum(parts[name] for name in largest) > total else ""
    return f" The margin is {total:.1f} logits short, most of all from {named}{offset}."
