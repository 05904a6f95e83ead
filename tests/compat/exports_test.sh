#!/usr/bin/env bash
# exports_test.sh LIBRARY HEADER: the library exports the header's functions, and nothing else.
set -euo pipefail
diff <(nm --dynamic --defined-only "$1" | cut -d' ' -f3 | sort) <(grep -oP 'ts_mooncake_\w+(?=\()' "$2" | sort)
