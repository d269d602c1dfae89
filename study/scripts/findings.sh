#!/usr/bin/env bash
# Makes the figures and results behind the docs' pages circuit, probes, results, conflict and cure. It keeps the runs
# and the results that exist already, so delete what should be made again. DATA names a copy of Omniglot, in place of the download.
set -euo pipefail
cd "$(dirname "$0")/.."
source study/scripts/result.sh

train() {
  [ -e "runs/$1" ] || python -m mechicl.train --data "${DATA:-omniglot}" --layers 2 --out "runs/$1" "${@:2}"
}

result attention-12l attention --ablate --episodes 256 --out docs/figures/attention.png
for counterfactual in swap-labels swap-images; do
  result "circuit-2l-$counterfactual" circuit --checkpoint omniglot-zipf-2l --counterfactual $counterfactual \
    --out "docs/figures/circuit-2l-$counterfactual.png"
  result "circuit-12l-$counterfactual" circuit --counterfactual $counterfactual --episodes 128
done
result circuit-2l-swap-labels-55 circuit --checkpoint omniglot-zipf-2l --max-edges 55
result circuit-2l-swap-class circuit --checkpoint omniglot-zipf-2l --counterfactual swap-class

paper=(--checkpoint omniglot-paper-28)
result explain-paper-28 explain "${paper[@]}" --episodes 1024 --diagram docs/figures/mechanism.png
result forecast-paper-28 explain "${paper[@]}" --forecast
result training-paper-28 explain "${paper[@]}" --training --episodes 1024
result repair-paper-28 repair "${paper[@]}" --out docs/figures/repair.png --save runs/repaired

[ -e runs/paper-seed-1 ] || python -m mechicl.train --preset paper-28 --data "${DATA:-omniglot}" --heldout-characters 23 \
  --layers 2 --steps 10000 --learning-rate 0.002 --eval-every 1000 --eval-episodes 256 --seed 1 --snapshots 10 \
  --out runs/paper-seed-1
result training-paper-seed-1 explain --checkpoint runs/paper-seed-1 --training --out docs/figures/training.png

even=(--encoder omniglot-zipf-2l --classes 1600 --alpha 0 --eval-every 2000 --eval-episodes 256)
train even-0 "${even[@]}" --steps 30000 --snapshots 15
for seed in 0 1 2; do
  train "even-$seed" "${even[@]}" --steps 10000 --snapshots 10 --seed $seed
  result "training-even-$seed" explain --checkpoint "runs/even-$seed" --training
done
result explain-even-0 explain --checkpoint runs/even-0

[ -e study/results/lessons ] || python -m mechicl.sweep lessons --data "${DATA:-omniglot}" --out runs/lessons \
  --results study/results/lessons
missed=$(grep -m 1 'p_bursty=1.0 p_relabel=0.0 freeze=ln_final' study/results/lessons/runs.csv | cut -d , -f 4)
result training-lessons explain --checkpoint "runs/lessons/runs/$missed" --training

train independent --encoder omniglot-zipf-2l --no-copy-output --steps 24000 --learning-rate 0.003 --eval-every 4000
small=(--encoder omniglot-zipf-2l --classes 1600 --eval-every 2000)
train attention-only "${small[@]}" --layers 3 --mlp-width 0 --heads 4 --pairs 4 --steps 6000
train narrow "${small[@]}" --layers 4 --mlp-width 96 --heads 4 --pairs 6 --steps 5000
for model in 2l=omniglot-zipf-2l 12l=omniglot-zipf paper-seed-1 independent; do
  [[ $model = *=* ]] && checkpoint=${model#*=} || checkpoint=runs/$model
  result "explain-${model%=*}" explain --checkpoint "$checkpoint"
  result "forecast-${model%=*}" explain --checkpoint "$checkpoint" --forecast
  result "repair-${model%=*}" repair --checkpoint "$checkpoint"
done
for run in repaired attention-only narrow even-0; do
  result "forecast-$run" explain --checkpoint "runs/$run" --forecast
done

result forecast-tied explain --checkpoint omniglot-tied --forecast
result explain-tied explain --checkpoint omniglot-tied
[ -e study/results/cure ] || python -m mechicl.sweep cure cure-long cure-paper --data "${DATA:-omniglot}" --compile \
  --out runs/cure --results study/results/cure
[ -e study/results/shared-maps.json ] || python -m study.scripts.cure_tables

result conflict-paper-28 conflict "${paper[@]}" --out docs/figures/conflict.png
result conflict-tied conflict --checkpoint omniglot-tied
for seed in 1 2; do
  train "ranking-$seed" --preset paper-28 --heldout-characters 23 --steps 10000 --learning-rate 0.002 --eval-every 2000 \
    --eval-episodes 256 --snapshots 0 --ranking-seed $seed --compile
  result "conflict-ranking-$seed" conflict --checkpoint "runs/ranking-$seed"
  result "explain-ranking-$seed" explain --checkpoint "runs/ranking-$seed"
done

python -m study.scripts.tables
