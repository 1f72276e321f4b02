# The second tier of checks, every night and by hand. checks.yml runs the first.
name: full

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  full:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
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
          rustup toolchain install 1.95 --profile minimal
          rustup default 1.95
      # The key names Python's version, because a virtual environment works only with the Python that made it.
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/bulwark-build
            ~/.cache/bulwark/tools
            ~/.cargo/registry
            ~/.npm
          key: full-${{ steps.python.outputs.python-version }}-${{ hashFiles('Cargo.lock', '.ci/*', '**/requirements.txt', 'tests/requirements/*') }}
          restore-keys: full-${{ steps.python.outputs.python-version }}-
      # Ubuntu refuses user namespaces by default. Bulwark would then use Landlock, but the tests cover both.
      - name: Allow user namespaces
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/full
