# Keeps the reports of bulwark.yml as notes on merge requests.
#
# A merge request brings its own .gitlab-ci.yml, so it can read every variable that its pipeline has. This file is
# therefore the .gitlab-ci.yml of a project of its own, which holds nothing else. There, set "Minimum role to use
# pipeline variables" to "No one allowed", add a pipeline schedule, and add these CI/CD variables:
#
#   BULWARK_URL, BULWARK_REV   Bulwark's repository and a commit of it
#   BULWARK_PROJECTS           The projects that are gated, as paths or numbers, split at white space
#   GITLAB_TOKEN               A token with the `api` scope and the Reporter role in those; masked and protected
#   SLACK_WEBHOOK_URL, DISCORD_WEBHOOK_URL   If you want summaries

bulwark-notes:
  image: python:3.13
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  # Two jobs at once could each post the first note.
  resource_group: bulwark-notes
  inherit:
    default: false
  variables:
    GIT_STRATEGY: none
  script:
    - |
      if [ -z "$BULWARK_URL" ] || [ -z "$BULWARK_REV" ]; then
        echo "Set BULWARK_URL and BULWARK_REV." >&2
        exit 2
      fi
      cd "$(mktemp -d)"
      git init --quiet
      git fetch --quiet --depth=1 -- "$BULWARK_URL" "$BULWARK_REV"
      git checkout --quiet FETCH_HEAD -- integrations
      python3 -I integrations/gitlab/notes.py
