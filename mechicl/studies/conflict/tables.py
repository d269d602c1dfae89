"""The study of conflicts as tables and sentences, for the command and the docs."""

from collections.abc import Callable

from mechicl.studies.conflict.dial import RANDOM_CONTROLS, Dial, Setting, Trial
from mechicl.studies.conflict.matching import PATCHES
from mechicl.studies.conflict.rivals import FEWEST, LONGLIST, SHORTLIST
from mechicl.studies.conflict.study import ConflictStudy
from mechicl.text import Table


def outcomes(study: ConflictStudy) -> Table:
    return Table(
        "Whose answer the model gives when two training classes swap labels in the context. The last column is "
        "full-output ICL with held-out images under the same labels, for which memory has no answer.",
        ["class ranks", "context's", "memory's", "neither", "right without memory"],
        [
            [
                each.band,
                *map(format, (each.outcomes.context, each.outcomes.memory, each.outcomes.neither, each.held_out)),
            ]
            for each in study.presence
        ],
    )


def pulls(study: ConflictStudy) -> Table:
    return Table(
        "The logits by which memory and the context each favour their own answer. Both are present in an episode if "
        "both pulls are positive, which by chance they are for held-out images under the same labels.",
        ["class ranks", "memory", "context", "both present", "by chance", "first two choices", "winner leads from"],
        [
            [
                *(each.band, f"{each.memory[-1]:z.1f}", f"{each.context[-1]:z.1f}", f"{each.both}"),
                *(f"{each.both_control.value:.2f}", f"{each.top_two}", each.leads_from or "no winner"),
            ]
            for each in study.presence
        ],
    )


def rivals(study: ConflictStudy) -> Table:
    if not study.rivals:
        return Table(f"In no band do outside labels win {FEWEST} of the ICL episodes, so there are no rivals.", [], [])
    lists = ["memory's first guess", f"among its first {SHORTLIST}", "neighbour", "neither", f"in {LONGLIST}"]
    return Table(
        "Of the ICL episodes that an outside label wins, the share in which it is memory's guess for the query's "
        f"image, or has one of the {SHORTLIST} output weights nearest the right label's. After a slash is the share "
        f"with another episode's list. Then come the two shares for lists of {LONGLIST}, and how often the same rival "
        "still wins when the labels or the images are drawn afresh.",
        ["label ranks", "episodes", *lists, "new labels", "new images"],
        [
            [
                *(each.band, f"{each.count:,}", f"{each.first_guess}"),
                f"{each.memory} / {each.memory_control.value:.2f}",
                f"{each.neighbour} / {each.neighbour_control.value:.2f}",
                f"{each.neither.value:.2f}",
                f"{each.memory_long.value:.2f}, {each.neighbour_long.value:.2f}",
                *(f"{share.value:.2f}" for share in (each.other_labels, each.other_images)),
            ]
            for each in study.rivals
        ],
    )


def match(study: ConflictStudy) -> Table:
    if not (found := study.match):
        return Table("There is no induction head, so no match to explain.", [], [])
    both = found.held_out, found.own
    rows = [["middle labels", *(f"{each.middle}" for each in both)]]
    rows += [["commonest labels", *(f"{each.common}" for each in both)]]
    rows += [
        [f"+ {PATCHES[key]}", *(f"{each.patched[key]} / {each.controls[key].value:.2f}" for each in both)]
        for key in found.own.patched
    ]
    return Table(
        f"The mean induction score of {', '.join(found.heads)}. A row with + takes one thing from the same images "
        "under middle labels. After the slash it is taken from them under two other common labels.",
        ["induction score", "held-out images", "the ten commonest classes, in conflict"],
        rows,
    )


def trial_name(trial: Trial) -> str:
    return f"{'found on' if trial.found_on else 'unseen'}, {trial.band}"


def _dial_table(dial: Dial | None, size: str, of: Callable[[Trial], list[Setting]], caption: str) -> Table:
    if not dial:
        return Table("", [], [])
    rows = [
        [
            *(trial_name(trial) if each is of(trial)[0] else "", f"{each.size:g}", f"{each.context}"),
            *(f"{share.value:.2f}" for share in (each.random, trial.bonus, each.memory, each.agreeing)),
        ]
        for trial in dial.trials
        for each in of(trial)
    ]
    return Table(caption, ["classes", size, "context's", "random", "flat bonus", "memory's", "right if agreed"], rows)


def steering(study: ConflictStudy) -> Table:
    dial = study.dial
    where = dial and f"{dial.hook}, at {'the query' if len(dial.positions) == 1 else 'every position'}"
    caption = f"Conflicts with a learned vector added to {where}. It was found on half of these classes, and the "
    caption += f"rest are unseen. The controls give the context's share with {RANDOM_CONTROLS} random vectors of "
    return _dial_table(dial, "strength", lambda trial: trial.steering, caption + "its norm, and with the best bonus.")


def subspaces(study: ConflictStudy) -> Table:
    caption = "The same, with a learned subspace there patched from one fixed episode of held-out images."
    return _dial_table(study.dial, "rank", lambda trial: trial.subspaces, caption)


TABLES = (outcomes, pulls, rivals, match, steering, subspaces)
