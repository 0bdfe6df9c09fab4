apiVersion: v2
name: common
description: What Decant's charts share. `make generate` copies it into each, so edit deploy/charts/common.
type: library
version: 0.1.0
