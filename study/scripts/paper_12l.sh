#!/usr/bin/env bash
# Makes the results and figures of omniglot-paper-12l, in about an hour of one core. It keeps the results that exist
# already, so delete what should be made again. runs/paper-12l is the folder of its training run, which one of them needs.
set -euo pipefail
cd "$(dirname "$0")/../.."
source study/scripts/result.sh

model=(--checkpoint omniglot-paper-12l)

result explain-paper-12l explain "${model[@]}" --episodes 1024 --out study/figures/account.png
result program-paper-12l explain "${model[@]}" --program --episodes 1024 --out study/figures/program.png
result forecast-paper-12l explain "${model[@]}" --forecast
result forecast-rarest explain "${model[@]}" --forecast --label-ranks 11801 12800 --episodes 256
script roles-paper-12l roles
result repair-paper-12l repair "${model[@]}"
result attention-paper-12l attention "${model[@]}" --ablate --episodes 256
result patch-paper-12l-heads patch "${model[@]}" --episodes 256
result patch-paper-12l-stream patch "${model[@]}" --episodes 256 --site resid_pre
result patch-paper-12l-images patch "${model[@]}" --episodes 256 --counterfactual swap-images --layer 0
script study-paper-12l paper_study
script trial-paper-12l paper_trial --data "${DATA:-omniglot}"
result training-paper-12l explain --checkpoint runs/paper-12l --training --episodes 256
result conflict-paper-12l conflict "${model[@]}"
for counterfactual in swap-labels swap-images; do
  result "circuit-paper-12l-$counterfactual" circuit "${model[@]}" --counterfactual $counterfactual --episodes 128
done
[ -e study/results/lessons-12l ] || python -m mechicl.sweep lessons-12l --data "${DATA:-omniglot}" --compile \
  --out runs/lessons-12l --results study/results/lessons-12l

python -m study.scripts.figures
python -m study.scripts.tables
