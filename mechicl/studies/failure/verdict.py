"""What the figures of an explanation amount to, in words."""

from mechicl.studies.failure.findings import LEAST_EPISODES, LEAST_GAP, Finding, has_icl
from mechicl.studies.failure.names import Cause, Factor, Sum
from mechicl.text import listed

_MOST = 0.5
_LITTLE = 0.25
"""Shares of a gap."""
_CLEARLY_LOWER = 0.95
_CLEAR_ICL = 0.7
_CLEAR_GAP = 0.25
"""ICL is never said to be absent at this accuracy, nor the failure where its interval reaches this gap."""


def causes(finding: Finding) -> list[Cause]:
    """Those whose intervention closes most of the band's gap, the strongest first."""
    removed = {cause: finding.effects[cause].removed for cause in Cause if finding.effects}
    found = [cause for cause, share in removed.items() if share.value >= _MOST and share.low > 0]
    return sorted(found, key=lambda cause: -removed[cause].value)


def judge(findings: list[Finding], episodes: int, reference_band: str) -> list[str]:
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
    failing = [finding for finding in trained if finding.effects]
    unsure = [finding.band for finding in trained if not finding.effects and not _lacks_gap(finding)]
    doubt = [f"There are too few episodes to tell whether ranks {listed(unsure)} fail: use more."] if unsure else []
    if not failing:
        widest = max(finding.gap.value for finding in trained)
        return doubt or [
            f"This model shows no selection failure: on trained labels its two scorings differ by {widest:.2f} at "
            f"most. Labels that it never trained on get {unseen.two_choice.value:.2f} by two-choice and "
            f"{unseen.full.value:.2f} by full output."
        ]
    usual = next(finding for finding in trained if finding.band == reference_band)
    # The ends tell the story, and the table has the bands between them.
    ends = failing if len(failing) <= 2 else [failing[0], failing[-1]]
    return [_answer(failing, ends), *(_judge_band(finding, usual) for finding in ends), *doubt]


def _lacks_gap(finding: Finding) -> bool:
    return finding.gap.value < LEAST_GAP and finding.gap.high < _CLEAR_GAP


def _answer(failing: list[Finding], ends: list[Finding]) -> str:
    said = f"The model answers from outside its context under ranks {listed(finding.band for finding in failing)}."
    if len(ends) == 2 and _dissociate(*ends) and _dissociate(*reversed(ends)):
        return f"{said} These are two failures: what mends one end does little for the other."
    return said


def _dissociate(one: Finding, other: Finding) -> bool:
    return bool(causes(one)) and other.effects[causes(one)[0]].removed.value < _LITTLE


def _judge_band(finding: Finding, usual: Finding) -> str:
    """A cause is told as the step that fails only if its factor is also lower than in the reference band."""
    found = causes(finding)
    if not found:
        said = f"neither intervention closes half of the gap.{_largest_loss(finding, usual)}"
    elif found[0] == Cause.UNDECIDED_LOOKUP and _is_lower(finding, usual, Factor.ATTENTION):
        attention, abstention = (finding.factors[factor].value for factor in (Factor.ATTENTION, Factor.ABSTENTION))
        usual_attention, usual_abstention = (
            usual.factors[each].value for each in (Factor.ATTENTION, Factor.ABSTENTION)
        )
        said = (
            f"the lookup does not decide, so little is copied. The induction heads give {attention:.0%} of their "
            f"attention to the label that they favour, and {abstention:.0%} to no label ({usual_attention:.0%} and "
            f"{usual_abstention:.0%} at ranks {usual.band})."
        )
    elif found[0] == Cause.SHORT_OUTPUT_WEIGHTS and _is_lower(finding, usual, Factor.OUTPUT_NORM):
        norm, usual_norm = (each.factors[Factor.OUTPUT_NORM].value for each in (finding, usual))
        said = (
            f"the copy arrives, but other labels have longer output weights. A perfect copy would bring these "
            f"{norm:.0f} logits ({usual_norm:.0f} at ranks {usual.band})."
        )
    else:
        said = (
            f"the intervention for '{found[0]}' closes most of the gap, but that step is no weaker here than at ranks "
            f"{usual.band}.{_largest_loss(finding, usual)}"
        )
    return f"Ranks {finding.band}: {said}{_winner(finding)}"


def _is_lower(finding: Finding, usual: Finding, factor: Factor) -> bool:
    return finding.factors[factor].value < _CLEARLY_LOWER * usual.factors[factor].value


def _largest_loss(finding: Finding, usual: Finding) -> str:
    parts = {name: part.value for name, part in finding.shortfall.items() if name != Sum.TOTAL}
    total = finding.shortfall[Sum.TOTAL]
    if total.low <= 0:
        return ""
    return (
        f" The leading label's margin is {total.value:.1f} logits less than at ranks {usual.band}, most of all through "
        f"its {max(parts, key=parts.__getitem__)}."
    )


def _winner(finding: Finding) -> str:
    if finding.winners is None:
        return ""
    stays = finding.winners.stays
    follows = [kept for kept in ("labels", "images") if stays[kept].low > stays["neither"].high]
    follows.sort(key=lambda kept: -stays[kept].value)
    origin = f", and depends on the episode's {' and less on its '.join(follows)}" if follows else ""
    return f" The winner has a median rank of {finding.winners.ranks[1]:,}{origin}."
