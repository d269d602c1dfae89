"""Time the explanation, the program's fit and the forecast, once each."""

import argparse
import time

import torch

import mechicl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="omniglot-paper-12l")
    args = parser.parse_args()
    model = mechicl.load(args.checkpoint)
    print(f"{args.checkpoint}, threads: {torch.get_num_threads()}")
    for work in (mechicl.explain_failure, mechicl.fit_program, mechicl.forecast_selection):
        start = time.perf_counter()
        work(model)
        print(f"{work.__name__}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
