name: Test and build

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test-and-build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        script: [.ci/run, scripts/release]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    # The scripts install Debian's packages, and the tests make cgroups, namespaces and mounts.
    container:
      image: docker.io/library/rust:1.95-bookworm
      options: --privileged --cgroupns=host
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup component add clippy rustfmt
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ${{ matrix.script }}
      - if: matrix.script == 'scripts/release'
        uses: actions/upload-artifact@v4
        with:
          name: killcord-${{ runner.arch }}
          path: target/release-files
