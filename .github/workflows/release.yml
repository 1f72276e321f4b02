# Builds the program for each system, tries it there, and drafts a release from a tag such as v0.1.0.
name: release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  program:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      # On Linux this builds in a manylinux image, so that the program runs on older systems too.
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: "1.95"
          manylinux: "2_28"
          args: --profile dist --strip --out dist
      - name: Try the wheel, and pack its program with the completions
        env:
          TARGET: ${{ matrix.target }}
        run: python scripts/package.py dist "$TARGET"
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.target }}", path: dist, if-no-files-found: error }

  sdks:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-node@v5
        with: { node-version: 22, package-manager-cache: false }
      - run: |
          pipx run build --wheel --outdir dist sdk/python
          cp docs/schema/*.json dist
          cd sdk/typescript && npm ci && npm pack --pack-destination ../../dist
      - uses: actions/upload-artifact@v4
        with: { name: sdks, path: dist, if-no-files-found: error }

  draft:
    if: github.ref_type == 'tag'
    needs: [program, sdks]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with: { path: dist, merge-multiple: true }
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        working-directory: dist
        run: |
          # Fails if the tag is not the version that was built.
          ls bulwark_cli-"${GITHUB_REF_NAME#v}"-*.whl
          sums=$(sha256sum -- *)
          echo "$sums" >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes -- *
