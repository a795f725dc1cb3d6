# Copy this to .github/workflows/ in your library's repository, and set the two variables.
# For the job on GPUs, also set the repository's variable HAS_GPU_RUNNER to true.
name: FSDP conformance

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

env:
  ADAPTER: mylib_adapter.py:MylibAdapter
  # The suite is not on PyPI. Give a wheel or a folder in your repository, or git+URL@COMMIT.
  SUITE: ./vendor/fsdp-conformance

jobs:
  conformance:
    strategy:
      fail-fast: false
      matrix:
        # A job for a runner that does not exist would queue for a day.
        device: ${{ fromJSON(vars.HAS_GPU_RUNNER == 'true' && '["sim", "cuda"]' || '["sim"]') }}
    runs-on: >-
      ${{ fromJSON(matrix.device == 'cuda' && '["self-hosted", "linux", "gpu"]' || '["ubuntu-latest"]') }}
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
