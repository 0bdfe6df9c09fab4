name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  publish:
    needs: ci
    # The image has buildah, skopeo, helm and gh.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Log in to the registry
        run: |
          echo "$GH_TOKEN" | buildah login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          echo "$GH_TOKEN" | helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
      - name: Publish the image and the charts
        run: deploy/release.sh "$GITHUB_REF_NAME" "ghcr.io/$GITHUB_REPOSITORY_OWNER" "$RUNNER_TEMP/release"
      - name: Publish the command line, the manifests and their checksums
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "$RUNNER_TEMP"/release/*
