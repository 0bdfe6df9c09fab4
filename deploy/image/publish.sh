#!/bin/sh
# Builds and pushes the image, then pins its digest for the charts. On any failure the pin stays.
# Usage: publish.sh REPOSITORY. ENGINE, PLATFORMS and BUILDER override the defaults below.
set -eu
cd "$(dirname "$0")/../.."
pin=deploy/charts/common/image.yaml

fail() {
    echo "make image: $1; $pin is unchanged" >&2
    exit 1
}

repository=${1:-}
case ${repository##*/} in
    '' | *[:@]*) fail "name a repository that you can push to, without a tag: make image IMAGE=REGISTRY/decant" ;;
esac
found=$(command -v buildah || command -v podman || command -v docker || true)
engine=${ENGINE:-$found}
[ -n "$engine" ] || fail "install buildah, podman or docker"
image=$repository:$(sed -n 's/^appVersion: //p' deploy/charts/decant/Chart.yaml)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
: >"$work/digest"
set -- --file deploy/image/Containerfile --platform "${PLATFORMS:-linux/amd64,linux/arm64}"
[ -z "${BUILDER:-}" ] || set -- "$@" --build-arg "BUILDER=$BUILDER"

if [ "${engine##*/}" = docker ]; then
    : >"$work/metadata"
    "$engine" buildx build "$@" --tag "$image" --push --metadata-file "$work/metadata" . ||
        fail "the build or the push failed"
    sed -n 's/.*"containerimage.digest": *"\([^"]*\)".*/\1/p' "$work/metadata" >"$work/digest"
else
    # A list left by an earlier run would keep that run's images.
    list=localhost/decant-build
    "$engine" manifest rm "$list" >/dev/null 2>&1 || true
    # buildah 1.28 does not set this by itself, and would emulate the compiler.
    native=linux/$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    "$engine" build "$@" --build-arg "BUILDPLATFORM=$native" --manifest "$list" . ||
        fail "the build failed"
    "$engine" manifest push --all --digestfile "$work/digest" "$list" "docker://$image" ||
        fail "the push failed"
fi
# buildah 1.28 exits with 0 when a push fails.
digest=$(grep -Ex -m 1 'sha256:[0-9a-f]{64}' "$work/digest") ||
    fail "$engine reported no digest; check that you can push to $repository"

cat >"$pin.new" <<PIN
# The image that the charts run. \`make image\` writes this file.
repository: $repository
digest: $digest
PIN
mv "$pin.new" "$pin"
deploy/copy.sh
echo "Pinned $repository@$digest"
