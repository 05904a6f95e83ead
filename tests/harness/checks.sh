# shellcheck shell=bash
# What the tests that are shell scripts share.

scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT

# expect WHAT ACTUAL WANTED
expect() {
  if [[ $2 != "$3" ]]; then
    printf 'FAILED: %s\n  got:    %s\n  wanted: %s\n' "$@" >&2
    exit 1
  fi
  echo "ok: $1"
}

# require_harness HARNESS [OPTION]...: skips the test if the harness cannot run, except in CI.
require_harness() {
  "$@" --check && return
  if [[ ${CI:-} == true ]]; then
    echo "FAILED: CI must run the RDMA harness" >&2
    exit 1
  fi
  exit 77
}
