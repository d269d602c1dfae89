"""Time the probes against TransformerLens's functions on the same model and episodes, and check that they agree."""

import argparse
import os
from collections.abc import Callable, Iterable
from functools import partial

os.environ.setdefault("TQDM_DISABLE", "1")

import torch
from torch import Tensor
from torch.testing import assert_close
from transformer_lens import patching
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

import mechicl
import probes
from benchmarks.ioi import GPT2, sample_prompts
from benchmarks.peer import as_edge
from benchmarks.timing import machine, now, peak_gigabytes, race
from mechicl.task.patterns import position_groups

PAIRS = 64
PROMPTS = 8
STRENGTHS = 17

Contests = dict[str, tuple[float, float]]
"""For each piece of work, TransformerLens's seconds and ours."""


def difference(answers: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda logits: -logits[:, -1].gather(1, answers).diff().mean()


def unrelated(model: mechicl.HookedModel, n: int) -> tuple[Tensor, Tensor, Tensor]:
    ranks = model.sampler.layout.middle_ranks()
    clean, corrupt = (mechicl.sample_episodes(model, "icl", n, seed=seed, label_ranks=ranks) for seed in (0, 1))
    return clean.tokens, corrupt.tokens, clean.answers


def scaling(model: mechicl.HookedModel, device: torch.device, episodes: int) -> None:
    for n in (episodes // 10, episodes):
        arguments = unrelated(model, n)
        began = now(device)
        probes.patch_activations(model, *arguments, "z")
        seconds = now(device) - began
        print(f"z, {n:,} pairs: {seconds:.1f} s, {seconds / n * 1e3:.1f} ms each, peak {peak_gigabytes(device):.2f} GB")


@torch.no_grad()
def activations(model: mechicl.HookedModel, device: torch.device, rounds: int) -> Contests:
    contests = {}
    clean, corrupt, answers = unrelated(model, PAIRS)
    peers = {"resid_pre": patching.get_act_patch_resid_pre, "z": patching.get_act_patch_attn_head_out_all_pos}
    for site, peer in peers.items():
        cache = model.run_with_cache(clean)[1]
        found: dict[str, object] = {}

        def keep(name: str, work: Callable[[], object], found: dict[str, object] = found) -> None:
            found[name] = work()

        ours = partial(probes.patch_activations, model, site=site)
        works: dict[str, Callable[[], object]] = {
            "TransformerLens": partial(peer, model, corrupt, cache, difference(answers)),
            "unrelated": lambda ours=ours: ours(clean, corrupt, answers).values,  # type: ignore[misc]
        }
        for name in ("swap-labels", "swap-query"):
            pairs = mechicl.sample_pairs(model, name, PAIRS, label_ranks=model.sampler.layout.middle_ranks())
            works[name] = partial(ours, *pairs.arguments)
        works["unrelated"]()
        times = race({name: partial(keep, name, work) for name, work in works.items()}, device, rounds)
        assert_close(found["unrelated"], found["TransformerLens"], atol=1e-4, rtol=0)
        for name, timing in times.items():
            print(f"{site}, {name}: {timing}, {times['TransformerLens'].median / timing.median:.1f}×")
        title = f"patching `{site}`, by layer and {'head' if site == 'z' else 'position'}"
        contests[title] = times["TransformerLens"].median, times["unrelated"].median
        contests[f"{title}, under `swap-query`"] = times["TransformerLens"].median, times["swap-query"].median
    return contests


@torch.no_grad()
def directions(model: mechicl.HookedModel, device: torch.device, rounds: int) -> Contests:
    """At the middle layer. TransformerLens runs the whole model for each strength, and for each subspace."""
    clean, corrupt, answers = unrelated(model, PAIRS)
    hook = f"blocks.{model.cfg.n_layers // 2}.hook_resid_pre"
    metric = difference(answers)
    rng = torch.Generator().manual_seed(0)
    strengths = torch.linspace(-4, 4, STRENGTHS).tolist()
    bases = torch.linalg.qr(torch.randn(STRENGTHS, model.cfg.d_model, 8, generator=rng))[0].to(device)
    direction = bases[0, :, 0]

    def hooked(tokens: Tensor, at: slice, changes: Iterable[Tensor]) -> Tensor:
        def add(change: Tensor, x: Tensor, hook: object) -> None:
            x[:, at] += change

        runs = (model.run_with_hooks(tokens, fwd_hooks=[(hook, partial(add, change))]) for change in changes)
        return torch.stack([metric(logits) for logits in runs])

    def interchanged() -> Tensor:
        new, old = (model.run_with_cache(x, names_filter=hook, return_type=None)[1][hook] for x in (clean, corrupt))
        return hooked(corrupt, slice(-1, None), ((new - old)[:, -1:] @ basis @ basis.T for basis in bases))

    steer = partial(probes.steer, model, clean, answers, hook, direction, strengths)
    added = [strength * direction for strength in strengths]
    contests: dict[str, tuple[Callable[[], Tensor], Callable[[], probes.Result]]] = {
        "steering the query": (partial(hooked, clean, slice(-1, None), added), steer),
        "steering every position": (partial(hooked, clean, slice(None), added), partial(steer, None)),
        "patching a subspace at the query": (
            interchanged,
            partial(probes.patch_subspace, model, clean, corrupt, answers, hook, dict(enumerate(bases))),
        ),
    }
    found = {}
    for title, (theirs, ours) in contests.items():
        assert_close(ours().values.flatten(), theirs(), atol=1e-3, rtol=0)
        times = race({"TransformerLens": theirs, "ours": ours}, device, rounds)
        for name, timing in times.items():
            print(f"{title}, {name}: {timing}, {times['TransformerLens'].median / timing.median:.1f}×")
        found[f"{title}, {STRENGTHS} times"] = times["TransformerLens"].median, times["ours"].median
    return found


def edges(model: mechicl.HookedModel, device: torch.device, rounds: int) -> Contests:
    clean, corrupt, answers = unrelated(model, PAIRS)
    began = now(device)
    theirs = attribution_patch(model, clean[:1], corrupt[:1], difference(answers[:1]), EdgeAttributionConfig("edge"))
    peer = now(device) - began
    frame = probes.attribute_edges(model, clean[:1], corrupt[:1], answers[:1], steps=0).to_frame()
    ours = {(row.source, row.destination, row.position): row.value for row in frame.itertuples()}
    pairs = [(ours.get(as_edge(*nodes), 0.0), score) for nodes, score in theirs.edge_scores.items()]
    assert_close(*torch.tensor(pairs).T, atol=1e-4, rtol=1e-4)
    print(f"edges, TransformerLens: {peer:.2f} s for one pair, so {peer * PAIRS:.0f} s for {PAIRS}")
    del theirs, ours, pairs

    def bare() -> None:
        """The least that the method needs: a clean forward pass, and a corrupt one with its backward pass."""
        with torch.no_grad():
            model.query_logits(clean)
        stream = model(corrupt, stop_at_layer=0).detach().requires_grad_()
        torch.autograd.grad(model.logits_from_stream(stream).gather(1, answers).diff().sum(), stream)

    attribute = partial(probes.attribute_edges, model, clean, corrupt, answers, steps=0)
    graph = probes.Graph.of(model, clean.shape[1], position_groups(device))
    times = race(
        {"bare passes": bare, "17 positions": attribute, "3 groups": partial(attribute, graph)}, device, 3 * rounds
    )
    for name, timing in times.items():
        share = timing.median / times["bare passes"].median
        print(f"edges, {name}: {timing}, {peer * PAIRS / timing.median:.0f}×, {share:.1f} times the bare passes")
    return {"scoring all edges, at 17 positions": (peer * PAIRS, times["17 positions"].median)}


@torch.no_grad()
def language_model(name: str, device: torch.device, rounds: int) -> Contests:
    """The prompts have one length, since TransformerLens's function takes no mask."""
    model = probes.load_model(name, device=device)
    prompts = sample_prompts(model, 16 * PROMPTS, 0)
    length = int((lengths := prompts.mask.sum(dim=1)).mode().values)
    clean, corrupt, answers = (part[lengths == length][:PROMPTS, -length:].to(device) for part in prompts[:3])
    cache = model.run_with_cache(clean)[1]
    found: dict[str, Tensor] = {}
    peer = partial(patching.get_act_patch_attn_head_out_all_pos, model, corrupt, cache, difference(answers))
    ours = partial(probes.patch_activations, model, clean, corrupt, answers, "z")
    works = {"TransformerLens": lambda: found.update(theirs=peer()), "ours": lambda: found.update(ours=ours().values)}
    times = race(works, device, rounds)
    assert_close(found["ours"], found["theirs"], atol=1e-2, rtol=0)
    for contender, timing in times.items():
        ratio = times["TransformerLens"].median / timing.median
        print(f"z, {name}, {PROMPTS} pairs of {length} tokens, {contender}: {timing}, {ratio:.1f}×")
    return {f"patching `z` in `{name}`": (times["TransformerLens"].median, times["ours"].median)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="omniglot-zipf")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scaling", type=int, metavar="EPISODES", help="measure only time and memory at this size")
    help = "measure only head patching on this language model, by default GPT-2 small"
    parser.add_argument("--model", "--gpt2", nargs="?", const=GPT2, help=help)
    parser.add_argument("--directions", action="store_true", help="measure only steering and subspace patching")
    args = parser.parse_args()
    model = mechicl.load(args.checkpoint, device=args.device)
    device = torch.device(model.cfg.device)
    print(f"{machine(device)}; {args.checkpoint}; medians and ranges")
    if args.scaling:
        scaling(model, device, args.scaling)
    elif args.model:
        language_model(args.model, device, args.rounds)
    elif args.directions:
        directions(model, device, args.rounds)
    else:
        activations(model, device, args.rounds)
        edges(model, device, args.rounds)


if __name__ == "__main__":
    main()
