#!/usr/bin/env bash
# Makes the results of every model but omniglot-paper-12l, and the manual's figures of them. It keeps the runs and the
# results that exist already, so delete what should be made again. DATA names a copy of Omniglot, in place of the download.
set -euo pipefail
cd "$(dirname "$0")/../.."
source study/scripts/result.sh
data=(--data "${DATA:-omniglot}")

python -m mechicl.circuit --checkpoint omniglot-zipf-2l --counterfactual swap-images \
  --out docs/figures/circuit-2l-swap-images.png
result circuit-2l-swap-labels circuit --checkpoint omniglot-zipf-2l
result circuit-12l-swap-labels circuit --episodes 128

for model in paper-28=omniglot-paper-28 2l=omniglot-zipf-2l 12l=omniglot-zipf tied=omniglot-tied uniform=omniglot-uniform; do
  result "explain-${model%=*}" explain --checkpoint "${model#*=}"
  result "program-${model%=*}" explain --checkpoint "${model#*=}" --program
  result "forecast-${model%=*}" explain --checkpoint "${model#*=}" --forecast
done
for model in paper-28=omniglot-paper-28 2l=omniglot-zipf-2l 12l=omniglot-zipf; do
  result "repair-${model%=*}" repair --checkpoint "${model#*=}"
done
result training-paper-28 explain --checkpoint omniglot-paper-28 --training --episodes 256

[ -e study/results/lessons ] || python -m mechicl.sweep lessons "${data[@]}" --out runs/lessons \
  --results study/results/lessons
[ -e study/results/cure ] || python -m mechicl.sweep cure cure-long cure-paper cure-scale cure-12l "${data[@]}" --compile \
  --out runs/cure --results study/results/cure
cured=runs/cure/runs/$(awk -F, '$2 == "cure-12l" {print $4}' study/results/cure/runs.csv)
result explain-cured explain --checkpoint "$cured" --episodes 1024
result program-cured explain --checkpoint "$cured" --program --episodes 1024

python -m study.scripts.figures
python -m study.scripts.tables
