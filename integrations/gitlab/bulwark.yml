# Gates each merge request, and keeps the report as one note. Include it, and extend its job:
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
# BULWARK_ARGS. The note needs GITLAB_TOKEN. Install what your agent needs in `before_script`.

.bulwark:
  image: rust:1.95
  interruptible: true
  rules:
    # Only in the project that the branch belongs to. In the parent, a fork's code would have the parent's variables.
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_PROJECT_ID
  # Two jobs at once could each post the first note.
  resource_group: $CI_JOB_NAME_SLUG-$CI_MERGE_REQUEST_IID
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
    paths: [.bulwark/reports]
    reports:
      junit: .bulwark/reports/junit.xml
  script:
    - |
      # Again, for a job that has rules of its own.
      if [ "${CI_MERGE_REQUEST_SOURCE_PROJECT_ID:-$CI_PROJECT_ID}" != "$CI_PROJECT_ID" ]; then
        echo "A fork's agent would run with this project's variables. Run the pipeline in the fork." >&2
        exit 2
      fi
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
      if [ -n "$SLACK_WEBHOOK_URL$DISCORD_WEBHOOK_URL" ]; then set -- "$@" --notify; fi
      if [ -n "$GITLAB_TOKEN" ] && [ -n "$CI_MERGE_REQUEST_IID" ]; then
        set -- "$@" --comment
      else
        echo "No note is posted: that needs GITLAB_TOKEN and a merge request."
      fi
      # BULWARK_ARGS is split at white space, and matches no files.
      set -f
      # shellcheck disable=SC2086
      bulwark "$@" $BULWARK_ARGS
