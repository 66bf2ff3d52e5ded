# What `test` and `test-engines` do first. They source this file from the repository's root.

step() {
  printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
  local TIMEFORMAT="-- %0U s and %0S s of CPU time: ${*:1:4}"
  time "$@"
}

set_up() {
  [ -x .venv/bin/python ] || step python3 -m venv .venv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
  [ -x .venv/bin/uv ] || step python -m pip install --quiet --disable-pip-version-check uv
  step uv pip install --quiet --group test
}

# Every part selects the whole workspace, so that all see the same features and share one build.
build() {
  step cargo build --locked --workspace --lib "$@"
  built=$(cargo metadata --no-deps --format-version 1 |
    python -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])')/debug
  # The package stays where it is, with the module that was just built beside its sources.
  install "$built/libchunkwise_python.so" python/chunkwise/_native.abi3.so
  export built PYTHONPATH=$PWD/python
}
