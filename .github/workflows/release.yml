name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The first also supplies the sdist and the pure wheel.
          - { runner: ubuntu-24.04, target: dist, files: "*" }
          - { runner: ubuntu-24.04-arm, target: dist, files: "*manylinux*" }
          - { runner: macos-15, target: macos-wheel, files: "*" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
      - uses: mamba-org/setup-micromamba@v3
        if: runner.os == 'Linux'
        with:
          init-shell: none
      - name: Check that the tag is the version
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - name: Build
        run: |
          make ${{ matrix.target }} PYTHON=python3.11
          make clean
          make ${{ matrix.target }} PYTHON=python3.12
      - name: Train a layer from each native wheel
        run: |
          .ci/try python3.11 fused dist/*-cp311-*.whl
          .ci/try python3.12 fused dist/*-abi3-*.whl
      - name: Train a layer from the pure wheel
        if: runner.os == 'Linux'
        run: .ci/try python3.12 xla dist/*-any.whl
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.runner }}
          path: dist/${{ matrix.files }}

  attach:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - name: Attach the files to the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file docs/changelog.md
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
