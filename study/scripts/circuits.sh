#!/usr/bin/env bash
# The results behind docs/finding-circuits.md, in about an hour of one core. It skips those that exist.
# MIB_RANKING names ioi-eap-ig.json, which is the EAP-IG ranking of GPT-2 small in hannamw/MIB-circuit-track.
set -euo pipefail
cd "$(dirname "$0")/../.."

run() {
  [ -e "study/results/circuits-$1.json" ] || python -m benchmarks.circuits "${@:2}" --out "study/results/circuits-$1.json"
}

run indirect-object --prompts 288
run flipped-object --task flipped-object --prompts 288 --alone --mib "${MIB_RANKING:-../shared/tasks/ioi-eap-ig.json}"
run greater-than --task greater-than
run agreement --task agreement
[ -e study/results/planted-circuits.json ] || python -m benchmarks.known_circuits
python -m study.scripts.tables
