# The first tier of checks, on every change. full.yml runs the rest.
name: checks

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        id: python
        with: { python-version: "3.11" }
      - uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none, generate-run-shell: false }
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      # The key names Python's version, because a virtual environment works only with the Python that made it.
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/bulwark-build
            ~/.cache/bulwark/tools
            ~/.cargo/registry
            ~/.npm
          key: checks-${{ steps.python.outputs.python-version }}-${{ hashFiles('Cargo.lock', '.ci/*', '**/requirements.txt', 'tests/requirements/*') }}
          restore-keys: checks-${{ steps.python.outputs.python-version }}-
      # Ubuntu refuses user namespaces by default. Bulwark would then use Landlock, but the tests cover both.
      - name: Allow user namespaces
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
