"""``patch``, ``attention``, ``attribute`` and ``circuit`` with ``--model`` and ``--task``."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechicl.cli.checkpoint import figure_path
from mechicl.cli.command import Parser
from mechicl.cli.runner import present
from mechicl.config import MAX_SEED
from mechicl.errors import MechiclError
from mechicl.system import check_writable

if TYPE_CHECKING:
    from probes import Task

HINT = "For a language model and your own text, give --model NAME --task FILE. With either, --help lists their flags."

_SITES = "z resid_pre resid_mid resid_post attn_out mlp_out q k v pattern neuron"
_COUNTERFACTUALS = {
    "shuffled": "the examples' outputs are shuffled",
    "query": "the query is another",
    "zero-shot": "there are no examples",
}
_METRICS = ("log_prob", "logit_diff", "margin", "kl")


def is_chosen(argv: list[str]) -> bool:
    return any(word.partition("=")[0] in ("--model", "--task") for word in argv)


def patch(argv: list[str]) -> None:
    parser = _parser("patch", "Find what carries a task's answer, by patching between prompts and counterfactuals.")
    add = parser.add_argument
    add("--site", choices=_SITES.split(), default="z", help="default: z, each head's output")
    add("--layer", type=int, help="the layer to patch, counting from 0 (default: all)")
    help = "the roles to patch, or all (default: 'last token' for heads and neurons, and else all)"
    add("--positions", nargs="+", metavar="ROLE", help=help)
    help = "patch one role at a time (default: only for sites without heads or neurons)"
    add("--by-position", action=argparse.BooleanOptionalAction, help=help)
    help = "put clean activations into the counterfactual run, or the reverse (default: denoise)"
    add("--direction", choices=("denoise", "noise"), default="denoise", help=help)
    add("--raw", action="store_true", help="give the metric itself, not the share of its gap")
    _add_metric(parser, (*_METRICS, "accuracy"))
    args = _parsed(parser, argv)

    from mechicl.studies.language.study import patch_task

    with _opened(parser, args) as (model, task):
        options = {name: getattr(args, name) for name in ("site", "positions", "by_position", "direction", "metric")}
        study = patch_task(model, task, normalize=not args.raw, layers=args.layer, **options)
    _present(study, study.result, args, task)


def attention(argv: list[str]) -> None:
    parser = _parser("attention", "Find the heads that attend from a task's last token to each of its roles.")
    args = _parsed(parser, argv)

    from mechicl.studies.language.study import attention_by_role

    with _opened(parser, args) as (model, task):
        study = attention_by_role(model, task)
    _present(study, study.result, args, task)


def attribute(argv: list[str]) -> None:
    parser = _parser("attribute", "Split a task's answer among heads, MLPs, neurons, roles, layers or tokens.")
    help = "what to split among; token is by integrated gradients (default: head)"
    parser.add_argument("--by", choices=("head", "neuron", "position", "lens", "token"), default="head", help=help)
    args = _parsed(parser, argv)

    from mechicl.studies.language.study import attribute_task

    with _opened(parser, args) as (model, task):
        study = attribute_task(model, task, args.by)
    _present(study, study.result, args, task)


def circuit(argv: list[str]) -> None:
    parser = _parser("circuit", "Find a task's circuit, and test it on prompts that the search did not see.")
    parser.add_number("--max-edges", 200, 1, 10**6, "the circuit's size")
    parser.add_number("--updates", 600, 0, 10**6, "gradient steps of the search")
    help = "give each role its own edges; without that, an edge holds at all positions, as in MIB (default: on)"
    parser.add_argument("--by-position", action=argparse.BooleanOptionalAction, default=True, help=help)
    help = "search again, with another seed and on each half of the prompts, and mark the edges that all searches find"
    parser.add_argument("--stability", action="store_true", help=help)
    _add_metric(parser, _METRICS)
    args = _parsed(parser, argv)

    from mechicl.studies.language.study import circuit_of_task

    with _opened(parser, args) as (model, task):
        options = {name: getattr(args, name) for name in ("updates", "stability", "metric")}
        study = circuit_of_task(model, task, args.max_edges, args.by_position, args.seed, **options)
    _present(study, study.circuit, args, task)


def _parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    add = parser.add_argument
    add("--model", required=True, help="a causal language model: its name on the Hugging Face Hub, or its folder")
    help = "JSON, JSON Lines, CSV or TSV, with the columns input and output, or clean, corrupt, right and wrong"
    add("--task", required=True, type=_file, metavar="FILE", help=help)
    help = "the file's own names for those columns, as in input=country output=capital"
    add("--columns", nargs="+", type=_column, default=[], metavar="NAME=YOURS", help=help)
    parser.add_number("--episodes", 64, 2, 100_000, "prompts to draw")
    parser.add_number("--seed", 0, 0, MAX_SEED, "seed of the prompts")
    parser.add_number("--shots", 5, 0, 1000, "examples in a prompt, for a file of pairs")
    help = "for a file of pairs: shuffled outputs, another query, or no examples (default: %(default)s)"
    add("--counterfactual", choices=_COUNTERFACTUALS, default="query", help=help)
    help = r"one example's text, in which \n is a line break (default: '%(default)s')"
    add("--template", default=r"{input}: {output}\n", help=help)
    help = "the figure's file, ending in .png, .svg or .pdf (default: %(default)s)"
    add("--out", type=figure_path, default=f"{command}.png", metavar="FILE", help=help)
    add("--save", type=_file, metavar="FILE", help="a .json file for what is found, which probes.load reads")
    return parser


def _add_metric(parser: Parser, choices: tuple[str, ...]) -> None:
    help = "default: logit_diff where the counterfactual has the wrong answer, and else log_prob"
    parser.add_argument("--metric", choices=choices, help=help)


def _file(text: str) -> Path:
    return Path(text).expanduser()


def _column(text: str) -> tuple[str, str]:
    name, _, yours = text.partition("=")
    if not yours:
        raise argparse.ArgumentTypeError(f"{text} maps no column: write it as input=country")
    return name, yours


def _parsed(parser: Parser, argv: list[str]) -> argparse.Namespace:
    args = parser.parse_args(argv)
    if args.save:
        if args.save.suffix.lower() != ".json" or args.save.resolve() == args.task.resolve() or args.save.is_dir():
            raise MechiclError(f"Cannot --save as {args.save}: give a name that ends in .json, and is not the task's.")
        check_writable(args.save)
    return args


@contextmanager
def _opened(parser: Parser, args: argparse.Namespace) -> Iterator[tuple[Any, "Task"]]:
    """Yields the model and the task, and fills in the flags whose defaults depend on them."""
    from mechicl.devices import resolve_device
    from probes import ProbeError, Task, load_model, read_task_file

    args.device = str(resolve_device(args.device))
    args.columns = dict(args.columns)
    try:
        # A bad file is refused before a model is downloaded.
        read_task_file(args.task, args.columns)
        model = load_model(args.model, device=args.device)
        task = Task.from_file(
            model,
            args.task,
            columns=args.columns,
            n=args.episodes,
            seed=args.seed,
            shots=args.shots,
            counterfactual=args.counterfactual,
            template=args.template.replace(r"\n", "\n"),
        )
        args.episodes = len(task)
        if task.recipe is None:
            for name in ("shots", "counterfactual", "template"):
                parser.note_ignored(args, name, "on a file of whole prompts")
                setattr(args, name, None)
        if "metric" in args and args.metric is None:
            args.metric = "logit_diff" if task.wrong and args.counterfactual in (None, "query") else "log_prob"
        yield model, task
    except ProbeError as error:
        raise MechiclError(str(error)) from error


def _present(study: Any, found: Any, args: argparse.Namespace, task: "Task") -> None:
    heading = (
        f"{args.model}: {len(task):,} prompts from {args.task} (seed {args.seed}), such as {task.clean[0][-200:]!r}, "
        f"with the answer {task.right[0]!r}."
    )
    if task.recipe and args.counterfactual and "metric" in args:
        heading += f" In the counterfactual, {_COUNTERFACTUALS[args.counterfactual]}."
    try:
        if args.save:
            found.save(args.save)
    finally:
        present(study, args, heading)
