name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  without-gpus:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports-sim
          path: reports/

  gpus:
    # Without such a runner the job would queue for a day, so the repository must say that it has
    # one. A pull request from a fork must not run code on our own machines.
    if: >-
      vars.HAS_GPU_RUNNER == 'true' && (
      github.event_name != 'pull_request' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        impl: [torch, torch-orig-params, torch-fsdp2]
    steps:
      - uses: actions/checkout@v4
      - run: ./dev gpu --fsdp-impl=${{ matrix.impl }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports-cuda-${{ matrix.impl }}
          path: reports/
