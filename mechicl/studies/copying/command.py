"""Find the tokens that a language model cannot copy from its context, and why."""

from dataclasses import replace
from pathlib import Path

from mechicl.cli.checkpoint import figure_path
from mechicl.cli.command import Parser
from mechicl.cli.runner import present
from mechicl.config import MAX_SEED
from mechicl.errors import MechiclError


def main(argv: list[str]) -> None:
    parser = Parser("copying", __doc__)
    help = "a causal language model: its name on the Hugging Face Hub, or its folder (default: %(default)s)"
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help=help)
    parser.add_number("--tokens", 200, 4, 5000, "tokens to measure, drawn evenly from the vocabulary")
    parser.add_number("--prompts", 24, 2, 1000, "prompts for each token")
    parser.add_number("--candidates", 0, 0, 10**6, "tokens to forecast in search of the worst; 0 is all of them")
    parser.add_number("--seed", 0, 0, MAX_SEED, "seed of the tokens and prompts")
    help = "a .npy file of training counts by token id, to rank the tokens by (default: rank them by id)"
    parser.add_argument("--counts", type=_file, metavar="FILE", help=help)
    help = "ordinary text, of about 40 kB; with it, a repair of the worst tokens is tried too"
    parser.add_argument("--text", type=_file, metavar="FILE", help=help)
    help = "the figure's file, ending in .png, .svg or .pdf (default: %(default)s)"
    parser.add_argument("--out", type=figure_path, default="copying.png", metavar="FILE", help=help)
    args = parser.parse_args(argv)
    for path in filter(None, (args.counts, args.text)):
        if not path.is_file():
            raise MechiclError(f"There is no file {path}: check its name.")

    from mechicl.devices import resolve_device
    from mechicl.studies.copying.files import read_counts, read_passages
    from mechicl.studies.copying.repair import compare_repairs, require_linear_logits
    from mechicl.studies.copying.study import study_copying, vocabulary
    from probes import ProbeError, load_model

    args.device = str(resolve_device(args.device))
    try:
        model = load_model(args.model, device=args.device)
        if model.tokenizer is None:
            raise MechiclError(
                f"{args.model} has no tokenizer: save one in its folder, with tokenizer.save_pretrained."
            )
        counts = args.counts and read_counts(args.counts, vocabulary(model))
        passages = args.text and read_passages(args.text, model)
        if passages is not None:
            require_linear_logits(model, passages)
        study = study_copying(model, args.model, args.tokens, args.prompts, args.candidates, counts, args.seed)
        heading = (
            f"{args.model}: {len(study.sample):,} of its {study.vocabulary:,} tokens, with {args.prompts} prompts "
            f"each (seed {args.seed}) and 95% intervals. A prompt shows two pairs of a cue and a label four times "
            "each, and then asks for one cue's label."
        )
        try:
            if passages is not None:
                study = replace(study, repair=compare_repairs(model, study.worst_first, passages, args.seed))
        finally:
            # The study took minutes, and holds whatever stops the repair.
            present(study, args, heading)
    except ProbeError as error:
        raise MechiclError(str(error)) from error


def _file(text: str) -> Path:
    return Path(text).expanduser()
