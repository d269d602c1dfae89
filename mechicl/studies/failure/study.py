"""The whole study of the selection failure: every band, against the healthiest."""

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.studies.failure.findings import LEAST_GAP, LEAST_ICL, fails, has_icl, measure_band, with_tests
from mechicl.studies.failure.interventions import choose_bonus
from mechicl.studies.failure.result import Explanation
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.checks import checked_count
from mechicl.studies.shared.heads import head_scores, place_of, ranked_heads
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import BATCH, score_episodes
from probes import exact

_STANDING_EPISODES = 256


def explain_failure(model: HookedModel, episodes: int = 512, seed: int = 0) -> Explanation:
    """Measures the selection failure in each band of label rank, and tests its two causes where it occurs.

    Args:
        model: A model from `load` or `train_model`.
        episodes: Episodes of each band. Causes are tested only with 32 or more.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next.

    Returns:
        An `Explanation`, which `verdict` puts into words and `plot` draws.

    Examples:
        >>> explanation = mechicl.explain_failure(model, episodes=8)
        >>> len(explanation.findings)
        7
    """
    episodes = checked_count("episodes", episodes)
    return explain(Reference(model, seed), episodes)


def verdict(explanation: Explanation) -> list[str]:
    """What an explanation amounts to, in words.

    Args:
        explanation: What `explain_failure` returned.

    Returns:
        The answer, and then a paragraph for each end of the ranks that fails.

    Examples:
        >>> mechicl.verdict(explanation)
        ['There are too few episodes to tell anything: use 32 or more, and better 512.']
    """
    if not isinstance(explanation, Explanation):
        raise MechiclError(f"A {type(explanation).__name__} has no verdict: give what explain_failure returned.")
    return explanation.summary()


@exact
def explain(reference: Reference, episodes: int) -> Explanation:
    reference = healthiest_reference(reference)
    findings = {}
    with progress("Measuring each band", len(reference.bands)) as advance:
        for band in reference.bands:
            findings[band] = measure_band(reference, band, episodes)
            advance(1)
    learns = any(has_icl(finding.two_choice) for finding in findings.values())
    failing = [band for band, finding in findings.items() if learns and fails(finding, episodes)]
    bonus = choose_bonus(reference, failing) if failing else None
    if bonus is not None:
        with progress("Testing the explanations", len(failing)) as advance:
            for band in failing:
                findings[band] = with_tests(findings[band], reference, band, episodes, bonus)
                advance(1)
    # Training pushes down the labels that it never shows, so failing on those is nothing to explain.
    untrained = measure_band(reference, reference.untrained, episodes)
    previous, same = (
        ranked_heads(head_scores(reference.model, reference.episodes[:BATCH], pattern))
        for pattern in ("previous-token", "same-class")
    )
    first = min(reference.induction_masks, default=reference.model.cfg.n_layers)
    return Explanation(
        previous_token_heads=[head for head in previous if place_of(head)[0] < first],
        same_class_heads=same,
        induction_heads=reference.induction_heads,
        has_mlps=not reference.model.cfg.attn_only,
        reference_band=reference.band.name,
        findings=[*findings.values(), untrained],
        episodes=episodes,
        bonus=bonus,
    )


def healthiest_reference(reference: Reference) -> Reference:
    """If the middle ranks fail, a band that does not is the better standard, and so is one that does twice as well."""

    def standing(band: Band) -> tuple[bool, float]:
        scored = score_episodes(reference.model, band.episodes(reference.model, _STANDING_EPISODES, reference.seed))
        two_choice = scored.two_choice.mean().item()
        full = scored.full.mean().item()
        return two_choice >= LEAST_ICL and two_choice - full < LEAST_GAP, full if two_choice >= LEAST_ICL else 0.0

    sound, usual = standing(reference.band)
    if sound:
        return reference
    standings = {band: standing(band) for band in reference.bands}
    best = max(standings, key=standings.__getitem__)
    sound, full = standings[best]
    better = sound or full > max(2 * usual, 0.5)
    return Reference(reference.model, reference.seed, best.ranks) if better else reference
