# Copy this to .github/workflows/ in your library's repository, and set the two variables.
name: FSDP conformance

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

env:
  ADAPTER: mylib_adapter.py:MylibAdapter
  SUITE: fsdp-conformance  # What pip installs: a pinned release, a wheel or a git URL.

jobs:
  conformance:
    strategy:
      fail-fast: false
      matrix:
        include:
          - device: sim
            runner: ubuntu-latest
          - device: cuda
            runner: [self-hosted, linux, gpu]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install . "$SUITE"
      # With the device named, a runner that has lost its GPUs is red, and does not fall back.
      - run: >-
          .venv/bin/fsdp-conformance run -n auto
          --fsdp-impl="$ADAPTER" --fsdp-device=${{ matrix.device }}
          --fsdp-report=reports/report.json --fsdp-html=reports/report.html
          --junitxml=reports/junit.xml
      # So is one with too few GPUs for some case.
      - run: .venv/bin/fsdp-conformance verify --require-complete reports/report.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: fsdp-conformance-${{ matrix.device }}
          path: reports/
