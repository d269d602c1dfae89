#!/usr/bin/env bash
# Makes the figures and results behind docs/circuit.md and docs/findings.md. It keeps the runs and the results that
# exist already, so delete what should be made again. DATA names a copy of Omniglot, in place of the download.
set -euo pipefail
cd "$(dirname "$0")/.."

train() {
  [ -e "runs/$1" ] || python -m mechicl.train --data "${DATA:-omniglot}" --layers 2 --out "runs/$1" "${@:2}"
}

result() {
  [ -e "docs/results/$1.json" ] && return
  json=$(python -m "mechicl.$2" "${@:3}" --json)
  python -m json.tool --compact <<<"$json" >"docs/results/$1.json"
}

result attention-12l attention --ablate --episodes 256 --out docs/figures/attention.png
result explain-paper-28 explain --checkpoint omniglot-paper-28 --out docs/figures/failure-paper-28.png
result repair-paper-28 repair --checkpoint omniglot-paper-28
result explain-12l explain --out docs/figures/failure.png
result explain-2l explain --checkpoint omniglot-zipf-2l
result explain-uniform explain --checkpoint omniglot-uniform
result repair-12l repair
for counterfactual in swap-labels swap-images; do
  result "circuit-2l-$counterfactual" circuit --checkpoint omniglot-zipf-2l --counterfactual $counterfactual \
    --out "docs/figures/circuit-2l-$counterfactual.png"
  result "circuit-12l-$counterfactual" circuit --counterfactual $counterfactual --episodes 128
done

train wide --encoder-channels 64 --encoder-steps 6000 --steps 12000 --learning-rate 0.001
train independent --encoder omniglot-zipf-2l --no-copy-output --steps 24000 --learning-rate 0.003
train relabel --encoder omniglot-zipf-2l --steps 16000 --p-relabel 0.25
result repair-2l repair --checkpoint omniglot-zipf-2l --retrained runs/relabel --out docs/figures/repair.png
for run in wide independent relabel; do
  result "explain-$run" explain --checkpoint "runs/$run"
done
result repair-independent repair --checkpoint runs/independent

train seed-1 --encoder omniglot-zipf-2l --steps 16000 --seed 1
train seed-2 --encoder omniglot-zipf-2l --steps 16000 --seed 2
train joint --joint --encoder-steps 50 --steps 8000 --eval-episodes 256
for run in seed-1 seed-2 joint; do
  result "explain-$run" explain --checkpoint "runs/$run"
done

python -m scripts.tables
