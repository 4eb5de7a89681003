name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  # `.ci/run --help` says what each step checks.
  check:
    name: ${{ matrix.step }}
    strategy:
      fail-fast: false
      matrix:
        step: [fast, linters, soak, system, release, image, sql, engines, monitoring]
        include:
          - {step: system, packages: prometheus}
          - {step: image, packages: catatonit}
          - {step: engines, packages: prometheus}
          - {step: monitoring, packages: prometheus prometheus-alertmanager}
    # This image comes with Chromium, podman and runc.
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      CARGO_INCREMENTAL: 0
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install the oldest Rust that the crate supports
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      # The scripts install Debian packages themselves only as root.
      - name: Install the programs that come as packages
        if: matrix.packages
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends ${{ matrix.packages }}
      - run: .ci/run ${{ matrix.step }}
