#!/usr/bin/env bash
# with_rdma_test.sh HARNESS: what with-rdma promises, in three boots.
# shellcheck disable=SC2016 # The guest expands the quoted scripts.
set -euo pipefail
harness=$1
# shellcheck source=tests/harness/checks.sh
source "$(dirname "$0")/checks.sh"

status_of() { "$@" >/dev/null 2>>"$scratch/messages" && echo 0 || echo $?; }

start_sleeper() {
  exec {sleeper}< <(TMPDIR=$scratch exec setpriv --pdeathsig KILL \
    "$harness" --guest bash -c 'echo awake; sleep 600')
  sleeper_pid=$!
}

carries_the_job() {
  local folder="$scratch/a folder, odd's" status=0
  local arguments=('two words' '' '$(exit) `x` *' "it's" $'line\nbreak' 'é')
  mkdir -p "$folder/out"
  echo readable >"$folder/input"
  (cd "$folder" && KVFERRY_NOTE='a "b" $c' OTHER=hidden "$harness" --guest --writable out bash -c '
    printf "%s|" "$@" >out/arguments
    echo "$PWD|$KVFERRY_NOTE|${OTHER:-}|$(<input)" >out/surroundings
    touch input 2>/dev/null || touch "$TMPDIR/file" "$HOME/file" out/scratch-only
    ls /sys/class/net /sys/class/infiniband >out/devices
    # In here the machine has a device of its own.
    "$0" sh -c "ibv_devices >out/nested; exit 3"; echo $? >>out/nested
    "$0" --timeout 1 sleep 600; echo $? >out/nested-limit
    setsid sleep 600 &
    seq 100000
    echo warning >/dev/stderr
    exit 42' "$harness" "${arguments[@]}") >"$scratch/stdout" 2>"$scratch/stderr" || status=$?

  expect "the exit status" "$status" 42
  expect "standard output" "$(cksum <"$scratch/stdout")" "$(seq 100000 | cksum)"
  expect "standard error" "$(<"$scratch/stderr")" warning
  expect "the arguments" "$(<"$folder/out/arguments")" "$(printf '%s|' "${arguments[@]}")"
  expect "the surroundings" "$(<"$folder/out/surroundings")" "$folder|a \"b\" \$c||readable"
  expect "what is writable" "$(cd "$folder/out" && echo scratch*)" scratch-only
  expect "the devices" "$(grep -v -e : -e '^$' "$folder/out/devices" | xargs)" "rxe0 dummy0 lo"
  expect "a run on the machine's own device" "$(grep -oE 'rxe0|^3$' "$folder/out/nested" | xargs)" "rxe0 3"
  expect "its time limit" "$(<"$folder/out/nested-limit")" 124
}

streams_and_dies_with_the_script() {
  local line
  read -r -u "$sleeper" line
  expect "output before the command ends" "$line" awake
  kill -KILL "$sleeper_pid"
  # The output ends only when QEMU has closed it.
  expect "the end of the output" "$(status_of timeout 60 cat <&"$sleeper")" 0
}

says_why_it_stops() {
  expect "the time limit" "$(status_of "$harness" --guest --timeout 1 sleep 600)" 124
  expect "no command" "$(status_of "$harness")" 125
  expect "a bad time limit" "$(status_of "$harness" --timeout soon true)" 125
  expect "a missing folder" "$(status_of "$harness" --writable "$scratch/none" true)" 125
  touch "$scratch/file"
  expect "an unusable cache" "$(XDG_CACHE_HOME=$scratch/file status_of "$harness" --guest true)" 125
  expect "the messages" "$(grep -c '^with-rdma: ' "$scratch/messages")" 5
}

require_harness "$harness" --guest
start_sleeper # Two guests run at once.
carries_the_job
streams_and_dies_with_the_script
says_why_it_stops
