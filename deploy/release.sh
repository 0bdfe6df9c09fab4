#!/bin/sh
# Pushes the image and the charts pinned to it, and leaves the command line's archives in FOLDER.
# Usage: release.sh TAG REGISTRY/OWNER FOLDER. It needs helm, skopeo and what `make image` needs,
# each logged in to the registry. PLATFORMS and HELM_PUSH_FLAGS override the defaults.
set -eu
[ $# = 3 ] || { echo "Usage: release.sh TAG REGISTRY/OWNER FOLDER" >&2 && exit 2; }
mkdir -p "$3"
tag=$1 out=$(cd "$3" && pwd)
# Registries take no capitals, and owners' names have them.
prefix=$(printf %s "$2" | tr '[:upper:]' '[:lower:]')
cd "$(dirname "$0")/.."
export PLATFORMS="${PLATFORMS:-linux/amd64,linux/arm64}"

versions=$(sed -n 's/^version = "\(.*\)"/v\1/p' Cargo.toml
    sed -n 's/^\(appVersion\|version\): /v/p' deploy/charts/decant*/Chart.yaml)
if [ "$(echo "$versions" | sort -u)" != "$tag" ]; then
    echo "release.sh: the tag $tag is not the version in Cargo.toml and in each Chart.yaml" >&2
    exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

deploy/image/publish.sh "$prefix/decant"
image=$prefix/decant@$(sed -n 's/^digest: //p' deploy/charts/common/image.yaml)

# The command line comes out of the image, so it is built once and is the same program.
for platform in $(echo "$PLATFORMS" | tr , ' '); do
    arch=${platform#linux/}
    skopeo --override-arch "$arch" copy --quiet "docker://$image" "dir:$work/$arch"
    for blob in "$work/$arch"/*; do
        if tar -tf "$blob" usr/local/bin/decant >/dev/null 2>&1; then
            tar -xf "$blob" -C "$work/$arch" usr/local/bin/decant LICENSE
        fi
    done
    ln -s decant "$work/$arch/kubectl-decant"
    tar -czf "$out/decant-$tag-linux-$arch.tar.gz" --owner=0 --group=0 \
        -C "$work/$arch" LICENSE kubectl-decant -C usr/local/bin decant
done

for chart in decant decant-infra decant-guest; do
    helm package "deploy/charts/$chart" --destination "$out"
    # shellcheck disable=SC2086 # The flags are separate words.
    helm push "$out/$chart-${tag#v}.tgz" "oci://$prefix/charts" ${HELM_PUSH_FLAGS:-}
done

deploy/render.sh "$out"
awk 'FNR == 1 { print "---" } { print }' deploy/crds/*.yaml >"$out/decant-crds.yaml"
(cd "$out" && sha256sum decant* >SHA256SUMS)
