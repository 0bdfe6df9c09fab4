apiVersion: v2
name: common
description: What Decant's charts share. Each links to it as charts/common.
type: library
version: 0.1.0
