#!/usr/bin/env bash
# Repeats the tests of omniglot-paper-12l on the second 12-layer model, in about 20 minutes of one core. It keeps the
# results that exist already, so delete what should be made again. DATA names a copy of Omniglot, in place of the download.
set -euo pipefail
cd "$(dirname "$0")/../.."
source study/scripts/result.sh

model=(--checkpoint study/omniglot-paper-seed-1)

result explain-seed-1 explain "${model[@]}" --episodes 1024
result patch-seed-1-images patch "${model[@]}" --episodes 256 --counterfactual swap-images --layer 0
result program-seed-1 explain "${model[@]}" --program --episodes 1024
result forecast-seed-1 explain "${model[@]}" --forecast
script study-seed-1 paper_study "${model[@]}"
script trial-seed-1 paper_trial "${model[@]}" --data "${DATA:-omniglot}"
# The head that brings back most in the patch above.
script roles-seed-1 roles "${model[@]}" --previous-token L0H5

python -m study.scripts.tables
