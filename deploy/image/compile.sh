#!/bin/sh
# Runs in the builder image, and fills the image's root. Usage: compile.sh amd64|arm64 ROOT
set -eu
arch=$1 root=$2
cd "$(dirname "$0")/../.."

case $arch in
    amd64) cpu=x86_64 ;;
    arm64) cpu=aarch64 ;;
    *) echo "compile.sh: no build for $arch; use amd64 or arm64" >&2 && exit 1 ;;
esac
target=$cpu-unknown-linux-gnu
if [ "$cpu" != "$(uname -m)" ]; then
    apt-get update
    apt-get install -y --no-install-recommends "crossbuild-essential-$arch"
    rustup target add "$target"
fi

RUSTFLAGS="-C target-feature=+crt-static -C linker=$cpu-linux-gnu-gcc -C strip=symbols" \
    cargo build --locked --release --target "$target" --workspace --exclude decant-tests --exclude decant-sim

built=${CARGO_TARGET_DIR:-target}/$target/release
for program in decant decant-decider decant-actuator-infra decant-actuator-guest; do
    install -D "$built/$program" "$root/usr/local/bin/$program"
done
install -D -m 644 LICENSE "$root/LICENSE"
# For a trace collector behind a public certificate.
install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"
