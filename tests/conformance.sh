#!/bin/sh
# Runs the scenarios of e2e/conformance.txt against the real programs. Usage: conformance.sh DIR [WORD]
set -eu
if [ ! -d "${1:-}" ]; then
    echo "Name the folder with the real programs: make conformance UPSTREAM=DIR" >&2
    exit 2
fi
DECANT_UPSTREAM=$(cd "$1" && pwd)
# A real Machine takes a dozen steps of four controllers to get its node.
export DECANT_UPSTREAM DECANT_PATIENCE="${DECANT_PATIENCE:-300}"
cd "$(dirname "$0")/.."

scenarios=$(grep '^[a-z]' tests/e2e/conformance.txt | grep -F -e "${2:-}") || {
    echo "No scenario of tests/e2e/conformance.txt has '$2' in its name" >&2
    exit 2
}
# A network of its own, with only loopback.
runner='["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "-"]'
# shellcheck disable=SC2086 # Each scenario is a word.
exec cargo test --locked --workspace --test e2e --config "target.'cfg(unix)'.runner=$runner" \
    -- --test-threads 4 --exact $scenarios
