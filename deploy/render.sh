#!/bin/sh
# Renders the charts with their defaults into plain manifests. Usage: render.sh [FOLDER]
set -eu
deploy=$(dirname "$0")
out=${1:-$deploy/manifests}
mkdir -p "$out"

for chart in decant decant-infra decant-guest; do
    # The CRDs stay in deploy/crds, so that `kubectl delete -f` on a manifest keeps the policies.
    case $chart in
        decant) set -- --set crds.enabled=false ;;
        *) set -- ;;
    esac
    objects=$("${HELM:-helm}" template decant "$deploy/charts/$chart" --namespace decant-system "$@")
    cat >"$out/$chart.yaml" <<MANIFEST
# Generated from deploy/charts/$chart by \`make generate\`.
apiVersion: v1
kind: Namespace
metadata:
  name: decant-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
$(printf '%s\n' "$objects" | sed '/^ *$/d; /^# Source: /d')
MANIFEST
done
