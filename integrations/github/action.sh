#!/usr/bin/env bash
# The steps of action.yml. Usage: action.sh plan | install | run
set -euo pipefail

built="$RUNNER_TEMP/bulwark-program"

# The runner reads commands from the log, so a message never holds an input.
fail() {
  echo "::error title=Bulwark::$1" >&2
  exit 2
}
output() { printf '%s=%s\n' "$1" "$2" >>"$GITHUB_OUTPUT"; }
digest() { git hash-object --stdin; }

is_on() {
  case "$2" in
    true) return 0 ;;
    false) return 1 ;;
    *) fail "The input '$1' must be true or false." ;;
  esac
}

moved="The change's code runs in this job, so it posts nothing. Take 'pull-requests: write' from the job, and add"
moved+=" integrations/github/bulwark-report.yml, which does."

plan() {
  [[ $HAS_SECRET == false ]] || fail "Remove the inputs 'token', 'slack-webhook' and 'discord-webhook'. $moved"
  local cache=${INPUT_CACHE:-true}
  case "$INPUT_COMMAND" in
    # Its job may have a token that writes, and a change's code may have written the cache.
    install) cache=${INPUT_CACHE:-false} ;;
    check | gate)
      # A fork can set these off, they have the secrets, and nothing here can tell whose code was checked out.
      case "$GITHUB_EVENT_NAME" in
        pull_request_target | issue_comment | workflow_run)
          fail "Under $GITHUB_EVENT_NAME a fork's agent could run with this repository's secrets. Use pull_request."
          ;;
      esac
      ;;
    *) fail "The input 'command' must be gate, check or install." ;;
  esac

  # It names the artifact and the comment. Folders whose names give the same slug differ in the hash.
  local slug
  slug=$(printf %s "$INPUT_TARGET" | LC_ALL=C tr '[:upper:]' '[:lower:]' | LC_ALL=C tr -cs 'a-z0-9' -)
  slug=${slug#-} && slug=${slug%-}
  output key "$INPUT_COMMAND-${slug:0:60}${slug:+-}$(digest <<<"$INPUT_TARGET" | cut -c1-8)"

  # A cache is never replaced, so each gate saves under a new key and restores the latest.
  local prefix sources
  prefix="bulwark-runs-$(digest <<<"$INPUT_TARGET")-"
  output runs-prefix "$prefix"
  output runs-key "$prefix$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT-$RANDOM"

  # The action's ref may be a branch that moves, so the key comes from its files.
  if is_on cache "$cache" && [[ -z $INPUT_PROGRAM ]]; then
    cd "$GITHUB_ACTION_PATH"
    sources=$(find . \( -name .git -o -name .bulwark -o -name target -o -name node_modules \) -prune -o -type f -print0 |
      LC_ALL=C sort -z | xargs -0 git hash-object --no-filters -- | digest)
    output program-key "bulwark-program-${ImageOS:-$RUNNER_OS}-$RUNNER_ARCH-$sources"
  fi
}

build() (
  # From here, the workspace's own toolchain file and Cargo settings do not apply.
  cd "$GITHUB_ACTION_PATH"
  if command -v rustup >/dev/null; then
    RUSTUP_TOOLCHAIN=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
    export RUSTUP_TOOLCHAIN
    rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
  fi
  command -v cargo >/dev/null || fail "This runner has no Rust. Install it, or give the input 'program'."
  cargo install --locked --path host/cli --root "$built" --target-dir "$RUNNER_TEMP/bulwark-build"
)

install() {
  local folder="$built/bin" program
  if [[ -n $INPUT_PROGRAM ]]; then
    program=$(type -P -- "$INPUT_PROGRAM") || fail "The input 'program' names nothing that can be run."
    # A folder of its own, so that nothing that lay beside it comes first on PATH.
    folder=$(mktemp -d "$RUNNER_TEMP/bulwark-given.XXXXXX")
    ln -s "$(cd "$(dirname -- "$program")" && pwd)/${program##*/}" "$folder/bulwark"
  elif [[ ! -x $folder/bulwark ]]; then
    build
  fi
  "$folder/bulwark" --version
  echo "$folder" >>"$GITHUB_PATH"
}

has_commit() { git rev-parse --quiet --verify --end-of-options "$1^{commit}" >/dev/null; }

# Sets `base`, and fetches it if the checkout lacks it.
find_base() {
  base=$INPUT_BASE
  if [[ -z $base && -n $PULL_REQUEST && $GITHUB_REF == refs/pull/*/merge && $(git rev-parse HEAD) == "$GITHUB_SHA" ]]; then
    # The event's base can be older than the one that GitHub merged with. A shallow commit still names its parents.
    base=$(git cat-file commit HEAD | sed -n '2s/^parent //p')
  fi
  base=${base:-$EVENT_BASE}
  [[ $base == *[!0]* ]] || fail "This event has no base to compare with. Give the input 'base'."
  if has_commit "$base"; then
    return
  elif has_commit "origin/$base"; then
    base=origin/$base
  else
    local fetch=(git fetch --quiet --no-tags)
    [[ $(git rev-parse --is-shallow-repository) == false ]] || fetch+=(--depth=1)
    "${fetch[@]}" -- origin "${base#origin/}" ||
      fail "The base cannot be fetched. Check its name, or give actions/checkout 'fetch-depth: 0'."
    base=$(git rev-parse 'FETCH_HEAD^{commit}')
  fi
}

# Passes the log on, but for the messages of `--dry-run-notify`, which go to a file.
keep_chat() {
  local line
  while IFS= read -r line || [[ -n $line ]]; do
    case "$line" in
      "slack: {"* | "discord: {"*) printf '%s\n' "$line" >>"$1" ;;
      *) printf '%s\n' "$line" ;;
    esac
  done
}

run() {
  local reports base extra flag code=0
  reports=$(mktemp -d "$RUNNER_TEMP/bulwark-reports.XXXXXX")
  local flags=("--target=$INPUT_TARGET" "--junit=$reports/junit.xml" "--markdown=$reports/report.md")

  if [[ $INPUT_COMMAND == gate ]]; then
    find_base
    flags+=("--base=$base")
  fi
  # Bulwark refuses a flag that is for the other command.
  [[ -z $INPUT_TRAFFIC ]] || flags+=("--traffic=$INPUT_TRAFFIC")
  [[ -z $INPUT_BASELINE ]] || flags+=("--baseline=$INPUT_BASELINE")
  if is_on strict "$INPUT_STRICT"; then flags+=(--strict); fi

  # All that the job with the token gets.
  local handover=$reports/handover
  mkdir "$handover"
  if is_on comment "$INPUT_COMMENT" && [[ -n $PULL_REQUEST ]]; then echo "$PULL_REQUEST" >"$handover/$KEY.request"; fi

  read -r -d '' -a extra <<<"$INPUT_ARGS" || true
  for flag in ${extra[@]+"${extra[@]}"}; do
    case "$flag" in
      --comment | --notify) fail "Remove --comment and --notify from the input 'args'. $moved" ;;
      --dry-run-notify) ;;
      *) flags+=("$flag") ;;
    esac
  done

  # An agent's words are in the log, where the runner would take `::name::` for a command.
  local resume
  resume=$(head -c 32 /dev/urandom | digest)
  echo "::stop-commands::$resume"
  bulwark "$INPUT_COMMAND" --dry-run-notify "${flags[@]}" 2>&1 | keep_chat "$handover/$KEY.chat" || code=$?
  printf '\n::%s::\n' "$resume"

  output exit-code "$code"
  # The code does not tell whether there was a verdict: an INCONCLUSIVE gate writes its report, and exits 2.
  if [[ -s $reports/report.md ]]; then
    output junit "$reports/junit.xml"
    output markdown "$reports/report.md"
    cp "$reports/report.md" "$handover/$KEY.md"
    output handover "$handover"
    # GitHub drops a summary past 1 MiB.
    LC_ALL=C awk '(size += length + 1) > 1000000 { exit } 1' "$reports/report.md" >>"$GITHUB_STEP_SUMMARY"
  else
    echo "Bulwark gave no verdict (exit code $code). The job's log has the cause." >>"$GITHUB_STEP_SUMMARY"
  fi
}

case "${1:-}" in
  plan) plan ;;
  install) install ;;
  run) run ;;
  *) fail "Usage: action.sh plan | install | run" ;;
esac
