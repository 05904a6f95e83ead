#!/usr/bin/env bash
# verbs_test.sh HARNESS PROGRAM...: runs the programs' verbs cases, all in one boot of the harness.
set -euo pipefail
# shellcheck source=tests/harness/checks.sh
source "$(dirname "$0")/checks.sh"

if [[ ${KVFERRY_TEST_VERBS:-} != 1 ]]; then
  require_harness "$1"
  KVFERRY_TEST_VERBS=1 "$1" bash "$(realpath "$0")" "$@"
  exit
fi

# Soft-RoCE's counter, or else the one that real adapters have.
shopt -s nullglob
counters=(/sys/class/infiniband/*/ports/*/hw_counters/sent_pkts)
((${#counters[@]} > 0)) || counters=(/sys/class/infiniband/*/ports/*/counters/port_xmit_packets)
sent_packets() { awk '{ sum += $1 } END { printf "%.0f\n", sum }' "${counters[@]}" /dev/null; }

expect "there are programs to run" "$(($# > 1))" 1
failures=0
for program in "${@:2}"; do
  before=$(sent_packets)
  "$program" "[transports],[verbs]" || failures=$((failures + 1))
  sent=$(($(sent_packets) - before))
  echo "${program##*/} sent $sent RDMA packets"
  ((sent > 0)) || failures=$((failures + 1))
done
expect "programs that failed or did not use RDMA" "$failures" 0
