#!/bin/sh
# Copies into each chart the files that it shares. Links would do for Helm, but Flux drops them.
set -eu
cd "$(dirname "$0")"

for chart in decant decant-infra decant-guest; do
    rm -rf "charts/$chart/charts"
    mkdir "charts/$chart/charts"
    cp -R charts/common "charts/$chart/charts/"
done
rm -rf charts/decant/definitions charts/decant/monitoring
cp -R crds charts/decant/definitions
mkdir charts/decant/monitoring
cp monitoring/alerts.yaml monitoring/dashboard.json charts/decant/monitoring/
