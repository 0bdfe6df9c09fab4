#!/bin/sh
# Links the four programs statically, into target/static/, from the dependencies of the debug build.
# The image's own build would compile every dependency again, which takes ten minutes.
set -eu

# Cargo calls this script again, in place of rustc, for the workspace's own crates alone.
if [ $# -gt 0 ]; then
    [ -z "${CARGO_BIN_NAME:-}" ] || set -- "$@" -C target-feature=+crt-static -C strip=symbols
    exec "$@"
fi

cd "$(dirname "$0")/../.."
target=${CARGO_TARGET_DIR:-target}
programs="decant decant-decider decant-actuator-infra decant-actuator-guest"
for program in $programs; do set -- "$@" --bin "$program"; done
RUSTC_WORKSPACE_WRAPPER=$PWD/tests/nodes/static.sh cargo build --locked --workspace "$@"
for program in $programs; do install -D "$target/debug/$program" "$target/static/$program"; done
