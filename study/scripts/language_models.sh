#!/usr/bin/env bash
# The results behind study/methods.md's language models, in about 20 minutes of one core. It skips those that exist.
# COUNTS is a folder with pythia.npy and gpt2.npy, from the repository bpwu1/confidence-regulation-neurons.
set -euo pipefail
cd "$(dirname "$0")/../.."
counts=${COUNTS:?give the folder of token counts}
mkdir -p runs
python -c "from pydoc_data.topics import topics; print(*' '.join(topics.values()).split())" >runs/text.txt

study() {
  local out=study/results/copying-$1.json json
  [ -e "$out" ] && return
  json=$(python -m mechicl.copying --model "${@:2}" --text runs/text.txt --out runs/copying.png --json)
  python -m json.tool --compact <<<"$json" >"$out"
}

study pythia-31m EleutherAI/pythia-31m --counts "$counts/pythia.npy" --tokens 300 --prompts 48 --candidates 10000
study pythia-70m EleutherAI/pythia-70m --counts "$counts/pythia.npy" --tokens 300 --prompts 48 --seed 1
study smollm2 HuggingFaceTB/SmolLM2-135M --tokens 128 --candidates 2000
study gpt2 openai-community/gpt2 --counts "$counts/gpt2.npy" --tokens 160
[ -e study/results/repeated-text.json ] || python -m benchmarks.repeated_text
python -m study.scripts.figures
python -m study.scripts.tables
