"""Find out why a checkpoint answers with labels that are not in its context."""

from dataclasses import asdict

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json


def main(argv: list[str]) -> None:
    args = CheckpointParser("explain", __doc__, episodes=512, figure=True).parse_args(argv)

    from mechicl.analysis.failure.study import explain_failure
    from mechicl.analysis.failure.verdict import causes, verdict
    from mechicl.views.failure import plot_explanation
    from mechicl.views.failure_tables import show_explanation
    from mechicl.views.text import print_text
    from probes import save_figure

    with opened(args) as model:
        explanation = explain_failure(model, args.episodes, args.seed)
        save_figure(plot_explanation(explanation), args.out)
    if args.json:
        supported = {finding.band: causes(finding) for finding in explanation.findings if finding.effects}
        summary = {"figure": str(args.out), "verdict": verdict(explanation), "causes": supported}
        print_json(provenance(args) | summary | asdict(explanation))
        return
    print_text(
        f"{args.checkpoint}: {len(explanation.induction_heads)} induction heads (seed {args.seed}), and "
        f"{args.episodes:,} other episodes of held-out classes a band (seed {args.seed + 1}). The 95% intervals "
        "resample characters and label pairs."
    )
    print()
    show_explanation(explanation)
    print(f"\nSaved the figure as {args.out}")
