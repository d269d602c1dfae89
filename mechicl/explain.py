"""Find out why a checkpoint answers with labels that are not in its context."""

from dataclasses import asdict

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run


def main(argv: list[str]) -> None:
    parser = Parser("explain", __doc__)
    parser.add_analysis_flags(episodes=512)
    analysis.add_figure(parser, "explain")
    args = parser.parse_args(argv)

    from mechicl.failure.study import explain_failure
    from mechicl.failure.tables import explanation_tables, methods
    from mechicl.failure.verdict import causes, verdict
    from mechicl.figures.failure import plot_explanation
    from probes.plots import save_figure

    explanation = explain_failure(analysis.open_model(args), args.episodes, args.seed)
    save_figure(plot_explanation(explanation), args.out)
    if args.json:
        supported = {finding.band: causes(finding) for finding in explanation.findings if finding.effects}
        summary = {"figure": str(args.out), "verdict": verdict(explanation), "causes": supported}
        print_json(analysis.provenance(args) | summary | asdict(explanation))
        return
    analysis.print_text(
        f"{args.checkpoint}: {len(explanation.induction_heads)} induction heads (seed {args.seed}), and "
        f"{args.episodes:,} other episodes of held-out classes a band (seed {args.seed + 1}). The 95% intervals "
        "resample characters and label pairs."
    )
    failing = any(finding.effects for finding in explanation.findings)
    print()
    for table in explanation_tables(explanation)[: None if failing else 1]:
        analysis.print_text(table.caption)
        analysis.print_table(table.columns, table.rows)
    for line in methods() if failing else ():
        analysis.print_text(line)
    print("\nVerdict")
    for line in verdict(explanation):
        analysis.print_text(line)
    print(f"\nSaved the figure as {args.out}")


if __name__ == "__main__":
    run(main)
