# shellcheck shell=bash
# What `.ci/run` and `.ci/full` share. Each of them sources this file from the top of the repository.

# The cache is outside the checkout, so that a fresh clone builds warm.
cache="${XDG_CACHE_HOME:-$HOME/.cache}/bulwark-build"
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$cache/host}"
export OLD_NODE="$cache/node-20/bin/node" NEW_NODE="$cache/node-26/bin/node"

scratch=$(mktemp -d)
background=
clean_up() {
  if [ -n "$background" ]; then kill -- "-$background" 2>/dev/null || true; fi
  rm -r "$scratch"
}
trap clean_up EXIT

# Runs a command under a heading, and prints how long it took.
step() {
  local name=$1 started=$SECONDS
  shift
  printf '\n==> %s\n' "$name"
  "$@"
  printf '<== %s: %d s (%d s since the start)\n' "$name" "$((SECONDS - started))" "$SECONDS"
}

# Starts a command in the background, at a lower priority. Only one may run at a time.
# It gets a process group of its own, so that `clean_up` can end all that it started.
start_background() {
  set -m
  (
    renice -n 5 "$BASHPID" >/dev/null
    "$@"
  ) >"$scratch/background.log" 2>&1 </dev/null &
  background=$!
  set +m
}

# Waits for the background command, prints its output, and fails if it failed.
wait_for_background() {
  local status=0
  wait "$background" || status=$?
  cat "$scratch/background.log"
  if [ "$status" != 0 ]; then exit "$status"; fi
  background=
}

# Installs a conda-forge package in a folder of its own, unless its program is there. Arguments: folder, program, package.
conda_install() {
  [ -x "$cache/$1/bin/$2" ] || micromamba create --yes --quiet --prefix "$cache/$1" --channel conda-forge "$3"
}

# Installs Python packages in a virtual environment. Arguments: its folder, and then those of `pip install`.
pip_install() {
  local folder="$cache/$1"
  shift
  [ -x "$folder/bin/python" ] || python3 -m venv "$folder"
  "$folder/bin/pip" install --quiet "$@"
}

# Puts `bulwark`, and the tools that both tiers use, on PATH.
use_common_tools() {
  export PATH="$CARGO_TARGET_DIR/release:$cache/venv/bin:$PATH:$cache/node-26/bin"
}

install_common_tools() {
  pip_install venv --requirement .ci/requirements.txt ./sdk/python
  conda_install node-20 node nodejs=20
  conda_install node-26 node nodejs=26
  (
    use_common_tools
    npm --prefix sdk/typescript ci --no-audit --no-fund
    npm --prefix sdk/typescript run build
  )
}

# Runs pytest, and fails if a test was skipped, so that a missing tool cannot pass for a success.
# The only tests that may be skipped are those that a developer turns on with BULWARK_TEST_LONG_PROMPTS.
run_pytest() {
  local output="$scratch/pytest-$BASHPID.log"
  pytest --quiet --color no -p no:cacheprovider --strict-markers --durations 15 -r fEs "$@" | tee "$output"
  if grep '^SKIPPED' "$output" | grep -v BULWARK_TEST_LONG_PROMPTS >&2; then
    echo "The tests above were skipped, which CI does not allow." >&2
    exit 1
  fi
}

# Runs pytest in this many processes. Each file stays in one process, because its tests share costly fixtures.
run_pytest_in_parallel() {
  local processes=$1
  shift
  run_pytest --numprocesses "$processes" --dist loadfile "$@"
}
