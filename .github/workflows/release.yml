name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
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
        with:
          init-shell: none
      - name: Check that the tag is the version
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - name: Build
        run: |
          make dist PYTHON=python3.11
          make clean
          make dist PYTHON=python3.12
      - name: Train a layer from each wheel
        run: |
          .ci/try python3.11 fused dist/*-cp311-*.whl
          .ci/try python3.12 fused dist/*-abi3-*.whl
          .ci/try python3.12 xla dist/*-any.whl
      - name: Attach the files to the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file docs/changelog.md
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
