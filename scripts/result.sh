# result NAME COMMAND FLAGS...: stores the command's JSON as docs/results/NAME.json, unless that exists.
result() {
  [ -e "docs/results/$1.json" ] && return
  json=$(python -m "mechicl.$2" "${@:3}" --json)
  python -m json.tool --compact <<<"$json" >"docs/results/$1.json"
}
