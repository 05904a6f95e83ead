#!/usr/bin/env bash
# install_test.sh BUILD_FOLDER: installs kvferry, and uses it as another project would.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
# shellcheck source=tests/harness/checks.sh
source "$root/tests/harness/checks.sh"
cmake=${CMAKE:-cmake}
prefix=$scratch/prefix
export KVFERRY_SECRET="the tests' own secret" LC_ALL=C
unset LD_LIBRARY_PATH DESTDIR

check_library() {
  local library symbols
  library=$(find "$prefix" -name libkvferry.so)
  expect "a versioned name" "$(readelf -d "$library" | grep -c 'soname: \[libkvferry\.so\.[0-9]')" 1
  expect "drivers among the link dependencies" "$(ldd "$library" | grep -E 'ibverbs|cuda|nccl')" ""

  symbols=$(nm --dynamic --defined-only --demangle "$library" | cut -d' ' -f3-)
  expect "Error's type is exported" "$(grep -cx 'typeinfo for kvferry::Error' <<<"$symbols")" 1
  # A free function, a class's own member or a class's type: nothing foreign, and nothing nested.
  expect "exports outside the API" "$(grep -vE \
    -e '^kvferry::([A-Z]\w*::)?(~?\w+|operator[^(]+|operator\(\))(\[abi:cxx11\])?\(' \
    -e '^(typeinfo|typeinfo name|vtable) for kvferry::\w+$' <<<"$symbols")" ""
  expect "exported names that no installed header has" "$(comm -23 \
    <(grep -oP '^kvferry::\K\w+' <<<"$symbols" | sort -u) \
    <(grep -rhoP '\w+' "$prefix/include" | sort -u))" ""
}

check_headers() {
  local header
  expect "folders of headers" "$(cd "$prefix/include" && find . -mindepth 1 -type d)" ./kvferry
  for header in "$prefix"/include/kvferry/*; do
    "${CXX:-c++}" -std=c++20 -fsyntax-only -I"$prefix/include" -include "$header" -x c++ /dev/null
  done
  expect "headers that say nothing of threads" \
    "$(grep -rL --exclude=export.hpp 'Threads:' "$prefix/include")" ""
}

# Runs the installed command, which ends with this script.
kvferry() { exec setpriv --pdeathsig TERM timeout 120 "$prefix/bin/kvferry" "$@"; }

check_example() {
  local input=$root/examples/dinov2-small.safetensors rows=257 hidden=384 rooms=(7 8 9) senders=() url each
  cp -r "$root/examples/prefill_worker" "$scratch/"
  "$cmake" -S "$scratch/prefill_worker" -B "$scratch/worker" -DCMAKE_PREFIX_PATH="$prefix"
  "$cmake" --build "$scratch/worker"

  exec {server}< <(kvferry bootstrap --listen 127.0.0.1:0)
  read -r -u "$server" url
  for each in "${rooms[@]}"; do
    kvferry send --bootstrap "$url" --room "$each" "$input" &
    senders+=($!)
    tail -c $((rows * hidden * 2)) "$input" >>"$scratch/sent"
  done
  timeout 120 "$scratch/worker/prefill_worker" "$url" $rows $hidden "${rooms[@]}" >"$scratch/received"
  for each in "${senders[@]}"; do wait "$each"; done
  expect "the bytes that the worker got" "$(sha256sum <"$scratch/received")" "$(sha256sum <"$scratch/sent")"
}

"$cmake" --install "$1" --prefix "$scratch/staged"
mv "$scratch/staged" "$prefix" # Nothing may depend on where it was installed.
check_library
check_headers
check_example
