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

  # One abi3 wheel serves every Python from 3.10 on, every torch and every GPU.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          # With --sdist the wheel is built from the source archive, which proves that complete.
          args: --release --sdist --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  try-wheel:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.10.0" }
          - { python: "3.14", torch: "torch" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: pip install '${{ matrix.torch }}' --index-url https://download.pytorch.org/whl/cpu
      - run: pip install dist/*.whl transformers matplotlib pytest
      - run: pytest
