# Posts the reports of bulwark.yml. Copy it to .github/workflows/ on the default branch, and replace OWNER/bulwark@COMMIT.
# GitHub runs the default branch's copy, so a change cannot edit the job that holds the token and the webhooks.
name: bulwark report

on:
  workflow_run:
    workflows: [bulwark]
    types: [completed]

permissions: {}

# Two runs at once could each post the first comment.
concurrency:
  group: bulwark-report-${{ github.event.workflow_run.head_repository.id }}-${{ github.event.workflow_run.head_branch }}

jobs:
  # Add no checkout and no cache here.
  report:
    if: github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    # Any branch's workflows can ask for the repository's secrets. Keep the webhooks in an environment
    # that only the default branch may use, and name it here.
    # environment: bulwark-report
    permissions:
      actions: read
      pull-requests: write
    steps:
      - uses: OWNER/bulwark/integrations/github/report@COMMIT
        with:
          slack-webhook: ${{ secrets.SLACK_WEBHOOK_URL }}
          discord-webhook: ${{ secrets.DISCORD_WEBHOOK_URL }}
