"""Run the path and edge probes on rotary language models, and check what must hold on any model."""

import argparse

import torch

import probes
from benchmarks.ioi import sample_prompts, whole_graph
from benchmarks.timing import machine, now

MODELS = ("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompts", type=int, default=4)
    args = parser.parse_args()
    print(machine(device := torch.device(args.device)))
    for name in args.models:
        model = probes.load_model(name, device=args.device)
        prompts = sample_prompts(model, args.prompts, 0)
        began = now(device)
        arguments = (model, *prompts[:3])
        graph = whole_graph(model, prompts)
        mask = prompts.mask
        scores = probes.attribute_edges(*arguments, graph, attention_mask=mask)
        head = scores.select(destination="logits", position="all").to_frame().query("source.str.contains('H')")
        head = head.source[head.value.abs().idxmax()]
        alone = graph.exists & ~graph.mask([probes.Edge(head, "logits", "all")])
        circuits = {"all": graph.exists, "none": graph.mask([]), "but one": alone}
        whole, none, lost = probes.patch_edges(*arguments, graph, circuits, normalize=False, attention_mask=mask).values
        clean, corrupt = (
            -probes.last_logits(model, tokens, attention_mask=mask).gather(1, prompts.answers.to(device)).diff().mean()
            for tokens in prompts[:2]
        )
        paths = probes.patch_paths(*arguments, direction="noise", attention_mask=mask)
        layer, _, index = head[1:].partition("H")
        print(f"{name}: {int(graph.exists.sum()):,} edges, {args.prompts} prompts, {now(device) - began:.0f} s")
        for claim, found, expected in (
            ("all edges give the clean run", whole, clean),
            ("no edges give the counterfactual", none, corrupt),
            (f"{head}'s path to the logits is its edge", paths.values[int(layer), int(index)], lost),
        ):
            print(f"  {claim}: {found:.4f} and {expected:.4f}")
            torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


if __name__ == "__main__":
    main()
