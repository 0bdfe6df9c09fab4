#!/usr/bin/env bash
# Builds the four programs of the last release from this repository's history, into target/released/.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=b096936
out=$PWD/target/released
if [[ $(cat "$out/commit" 2>/dev/null) == "$commit" ]]; then
  exit
fi
if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
  echo "This clone lacks the release's commit $commit: run 'git fetch --unshallow'." >&2
  exit 1
fi

rm -rf "$out/source"
mkdir -p "$out/source"
# With the commit's own times on the files, cargo would take an earlier release's build for current.
git archive "$commit" | tar -xm -C "$out/source"
programs=(decant decant-decider decant-actuator-infra decant-actuator-guest)
cd "$out/source"
CARGO_INCREMENTAL=0 cargo build --locked --workspace --target-dir "$out/target" "${programs[@]/#/--bin=}"
cd "$out/target/debug"
cp "${programs[@]}" "$out/"
echo "$commit" >"$out/commit"
