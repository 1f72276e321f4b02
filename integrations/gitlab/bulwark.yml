# Gates each merge request. Include it, and extend its job:
#
#   include:
#     - local: ci/bulwark.yml
#   bulwark:
#     extends: .bulwark
#     variables:
#       BULWARK_URL: URL      # Bulwark's repository and a commit of it, unless the image has `bulwark`
#       BULWARK_REV: COMMIT
#
# The other variables are BULWARK_COMMAND (gate or check), BULWARK_TARGET, BULWARK_BASE, BULWARK_TRAFFIC and
# BULWARK_ARGS. Install what your agent needs in `before_script`.
#
# To isolate a native agent, the runner must allow user namespaces, or have Linux 6.2 with Landlock and give its
# containers the capability SYS_PTRACE.
#
# The change's code can read every variable of this pipeline, so none may be a token that writes.
# bulwark-notes.yml posts the report, from another project.

.bulwark:
  image: rust:1.95
  interruptible: true
  rules:
    # Only in the project that the branch belongs to. In the parent, a fork's code would have the parent's variables.
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_PROJECT_ID
  variables:
    GIT_DEPTH: "0"
  cache:
    - key: bulwark-program-$BULWARK_REV
      paths: [.bulwark/program]
      when: always
    - key: bulwark-runs-$CI_JOB_NAME_SLUG-$CI_COMMIT_REF_SLUG
      paths: [.bulwark/runs]
      when: always
  artifacts:
    when: always
    expose_as: Bulwark report
    paths: [.bulwark/reports/]
    reports:
      junit: .bulwark/reports/junit.xml
  # Before the clone, since `before_script` already runs the change's code.
  hooks:
    pre_get_sources_script:
      - &refuse |
        # Again, for a job that has rules of its own.
        if [ "${CI_MERGE_REQUEST_SOURCE_PROJECT_ID:-$CI_PROJECT_ID}" != "$CI_PROJECT_ID" ]; then
          echo "A fork's agent would run with this project's variables. Run the pipeline in the fork." >&2
          exit 2
        fi
        if [ -n "${GITLAB_TOKEN:+set}${SLACK_WEBHOOK_URL:+set}${DISCORD_WEBHOOK_URL:+set}" ]; then
          echo "The change's code could read GITLAB_TOKEN, SLACK_WEBHOOK_URL or DISCORD_WEBHOOK_URL here." >&2
          echo "Remove them from this pipeline, and give new ones to a project that runs bulwark-notes.yml." >&2
          exit 2
        fi
  script:
    # For a job that has hooks of its own.
    - *refuse
    - |
      export PATH="$PATH:$CI_PROJECT_DIR/.bulwark/program/bin"
      if ! command -v bulwark >/dev/null; then
        if [ -z "$BULWARK_URL" ] || [ -z "$BULWARK_REV" ]; then
          echo "Set BULWARK_URL and BULWARK_REV, or use an image that has bulwark." >&2
          exit 2
        fi
        cargo install --locked --git "$BULWARK_URL" --rev "$BULWARK_REV" --root "$CI_PROJECT_DIR/.bulwark/program" bulwark
      fi
    - |
      rm -rf .bulwark/reports
      mkdir -p .bulwark/reports
      set -- "${BULWARK_COMMAND:-gate}" "--target=${BULWARK_TARGET:-.}"
      set -- "$@" --junit=.bulwark/reports/junit.xml --markdown=.bulwark/reports/report.md
      if [ "$1" = gate ]; then
        # What the pipeline builds on: the target's tip if it is of merged results, and otherwise the merge base.
        base=${BULWARK_BASE:-${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}}
        if [ -z "$base" ]; then
          echo "This pipeline has no base to compare with. Set BULWARK_BASE." >&2
          exit 2
        fi
        # A runner reuses its clone, so a branch that it has may be old. Only a commit is taken as it is.
        if [ "$(git rev-parse --quiet --verify --end-of-options "$base^{commit}")" != "$base" ]; then
          if ! git fetch --quiet --no-tags -- origin "${base#origin/}"; then
            echo "The base cannot be fetched. Check BULWARK_BASE." >&2
            exit 2
          fi
          base=$(git rev-parse "FETCH_HEAD^{commit}")
        fi
        set -- "$@" "--base=$base"
      fi
      if [ -n "$BULWARK_TRAFFIC" ]; then set -- "$@" "--traffic=$BULWARK_TRAFFIC"; fi
      # BULWARK_ARGS is split at white space, and matches no files.
      set -f
      set -- "$@" --dry-run-notify
      for flag in $BULWARK_ARGS; do
        case "$flag" in
          --comment | --notify)
            echo "Remove --comment and --notify from BULWARK_ARGS. bulwark-notes.yml posts the report." >&2
            exit 2
            ;;
          --dry-run-notify) ;;
          *) set -- "$@" "$flag" ;;
        esac
      done
      # The messages of --dry-run-notify are kept for bulwark-notes.yml. Not every shell has pipefail.
      code=$(mktemp)
      { bulwark "$@" 2>&1 && echo 0 >"$code" || echo "$?" >"$code"; } | while IFS= read -r line || [ -n "$line" ]; do
        case "$line" in
          "slack: {"* | "discord: {"*) printf '%s\n' "$line" >>.bulwark/reports/chat.txt ;;
          *) printf '%s\n' "$line" ;;
        esac
      done
      [ "$(cat "$code")" = 0 ] || exit "$(cat "$code")"
