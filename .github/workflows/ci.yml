name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: Swatinem/rust-cache@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/chunkwise
          key: kernels-${{ hashFiles('crates/**/*.cu', 'crates/**/*.cuh') }}
          restore-keys: kernels-
      - run: scripts/test

  oldest-rust:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.89 1.94 --profile minimal
      - run: cargo +1.89 check --locked --workspace
      - run: cargo +1.94 check --locked --manifest-path crates/chunkwise-candle/Cargo.toml

  # This builds each crate from the archive that would be published, and uploads nothing.
  crates:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: cargo publish --locked --workspace --dry-run

  # One abi3 wheel for each processor serves every Python from 3.10 on, every torch and every GPU.
  build:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      matrix:
        include:
          # With --sdist the wheel is built from the source archive, which proves that complete.
          - { runner: ubuntu-24.04, target: x86_64, options: --sdist }
          - { runner: ubuntu-24.04-arm, target: aarch64, options: "" }
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --out dist ${{ matrix.options }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.target }}
          path: dist
          if-no-files-found: error

  try-wheel:
    needs: build
    runs-on: ${{ matrix.machine.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        machine:
          - { runner: ubuntu-24.04, target: x86_64 }
          - { runner: ubuntu-24.04-arm, target: aarch64 }
        versions:
          - { python: "3.10", torch: "torch==2.10.0" }
          - { python: "3.14", torch: "torch" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.machine.target }}
          path: dist
      - run: pip install '${{ matrix.versions.torch }}' --index-url https://download.pytorch.org/whl/cpu
      - run: pip install dist/*.whl
      - run: scripts/test-installed
      - run: pip install accelerate matplotlib peft pydantic pytest transformers
      - run: pytest

  # A version can be published only once, so neither registry gets one before every job has passed.
  release:
    if: github.ref_type == 'tag'
    needs: [test, oldest-rust, crates, try-wheel]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - name: Require the tag to name the version of every crate, which is the Python package's too
        run: |
          for manifest in Cargo.toml crates/chunkwise-candle/Cargo.toml; do
            versions=$(cargo metadata --no-deps --format-version 1 --manifest-path "$manifest" |
              jq --raw-output '[.packages[].version] | unique | join(" ")')
            if [ "v$versions" != "$GITHUB_REF_NAME" ]; then
              echo "The tag is $GITHUB_REF_NAME, but $manifest has $versions." >&2
              exit 1
            fi
          done

  # PyPI must list this workflow and the environment `release` as a trusted publisher.
  publish-python:
    needs: release
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1

  publish-crates:
    needs: release
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: release
    steps:
      - uses: actions/checkout@v5
      # The job `crates` has built these archives.
      - run: cargo publish --locked --workspace --no-verify
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}

  # It is a workspace of its own, and its archive can be built only once `chunkwise` is published.
  publish-candle:
    needs: publish-crates
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: release
    steps:
      - uses: actions/checkout@v5
      - run: cargo publish --manifest-path crates/chunkwise-candle/Cargo.toml
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}
