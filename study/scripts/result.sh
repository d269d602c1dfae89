# result NAME COMMAND FLAGS...: stores the command's JSON as study/results/NAME.json, unless that exists.
result() {
  [ -e "study/results/$1.json" ] && return
  json=$(python -m "mechicl.$2" "${@:3}" --json)
  python -m json.tool --compact <<<"$json" >"study/results/$1.json"
}

# script NAME SCRIPT FLAGS...: the same for one of study.scripts, which writes its own file.
script() {
  [ -e "study/results/$1.json" ] || python -m "study.scripts.$2" --name "$1" "${@:3}"
}
