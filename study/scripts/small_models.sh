#!/usr/bin/env bash
# Makes the results of every model but omniglot-paper-12l, and the manual's figures of them. It keeps the runs and the
# results that exist already, so delete what should be made again. DATA names a copy of Omniglot, in place of the download.
set -euo pipefail
cd "$(dirname "$0")/../.."
source study/scripts/result.sh
data=(--data "${DATA:-omniglot}")

train() {
  [ -e "runs/$1" ] || python -m mechicl.train "${data[@]}" --layers 2 --out "runs/$1" "${@:2}"
}

python -m mechicl.circuit --checkpoint omniglot-zipf-2l --counterfactual swap-images \
  --out docs/figures/circuit-2l-swap-images.png
result circuit-2l-swap-labels circuit --checkpoint omniglot-zipf-2l
result circuit-12l-swap-labels circuit --episodes 128

small=(--checkpoint omniglot-paper-28)
result explain-paper-28 explain "${small[@]}" --episodes 1024 --diagram docs/figures/mechanism.png
result forecast-paper-28 explain "${small[@]}" --forecast
result training-paper-28 explain "${small[@]}" --training --episodes 1024
result repair-paper-28 repair "${small[@]}" --save runs/repaired

recipe=(--preset paper-28 --heldout-characters 23 --steps 10000 --learning-rate 0.002 --eval-episodes 256)
train paper-seed-1 "${recipe[@]}" --eval-every 1000 --seed 1 --snapshots 10
result explain-paper-seed-1 explain --checkpoint runs/paper-seed-1
result training-paper-seed-1 explain --checkpoint runs/paper-seed-1 --training
for seed in 1 2; do
  train "ranking-$seed" "${recipe[@]}" --eval-every 2000 --snapshots 0 --ranking-seed $seed --compile
  result "explain-ranking-$seed" explain --checkpoint "runs/ranking-$seed"
done

result explain-2l explain --checkpoint omniglot-zipf-2l
result explain-tied explain --checkpoint omniglot-tied
for model in 2l=omniglot-zipf-2l 12l=omniglot-zipf; do
  result "forecast-${model%=*}" explain --checkpoint "${model#*=}" --forecast
  result "repair-${model%=*}" repair --checkpoint "${model#*=}"
done

few=(--encoder omniglot-zipf-2l --classes 1600 --eval-every 2000)
train even-0 "${few[@]}" --alpha 0 --eval-episodes 256 --steps 30000 --snapshots 15
train attention-only "${few[@]}" --layers 3 --mlp-width 0 --heads 4 --pairs 4 --steps 6000
train narrow "${few[@]}" --layers 4 --mlp-width 96 --heads 4 --pairs 6 --steps 5000
train independent --encoder omniglot-zipf-2l --no-copy-output --steps 24000 --learning-rate 0.003 --eval-every 4000
for run in paper-seed-1 repaired independent attention-only narrow even-0; do
  result "forecast-$run" explain --checkpoint "runs/$run" --forecast
done

[ -e study/results/lessons ] || python -m mechicl.sweep lessons "${data[@]}" --out runs/lessons \
  --results study/results/lessons
[ -e study/results/cure ] || python -m mechicl.sweep cure cure-long cure-paper "${data[@]}" --compile \
  --out runs/cure --results study/results/cure

python -m study.scripts.figures
python -m study.scripts.tables
