"""Time the measurement of 200 tokens, and the forecast of the whole vocabulary."""

import argparse

import torch

import probes
from benchmarks.timing import machine, peak_gigabytes, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    device = torch.device(args.device)
    model = probes.load_model(args.model, device=device)
    works = {
        "measure_copying": lambda: probes.measure_copying(model, range(1000, 1200)),
        "forecast_copying": lambda: probes.forecast_copying(model),
    }
    for name, timing in race(works, device, rounds=1).items():
        print(f"{name}: {timing.median:.0f} s")
    print(f"{machine(device)}; peak {peak_gigabytes(device):.1f} GB")


if __name__ == "__main__":
    main()
