# Answers `/bulwark attack | fix [pr] | replay | help` on pull requests.
# Copy it to .github/workflows/ on the default branch, and replace OWNER/bulwark@COMMIT.
name: bulwark commands

on:
  issue_comment:
    types: [created]

permissions: {}

env:
  TARGET: .
  # Flags for every command, such as --build; and those for one alone, such as --trials 50.
  ARGS: ""
  ATTACK_ARGS: ""
  FIX_ARGS: ""

jobs:
  # Checks out nothing. It names a job only for a writer's command, on a branch of this repository.
  read:
    if: github.event.issue.pull_request && startsWith(github.event.comment.body, '/bulwark')
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      pull-requests: write
    outputs:
      job: ${{ steps.read.outputs.job }}
      commit: ${{ steps.read.outputs.commit }}
      request: ${{ steps.read.outputs.request }}
    steps:
      - id: read
        uses: OWNER/bulwark/integrations/github/commands@COMMIT
        with: { step: read }

  # Runs the agent, with a token that can only read.
  run:
    needs: read
    if: needs.read.outputs.job == 'run'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
    steps: &run
      - uses: OWNER/bulwark@COMMIT
        with: { command: install }
      - uses: actions/checkout@v5
        with:
          ref: ${{ needs.read.outputs.commit }}
          persist-credentials: ${{ needs.read.outputs.job == 'ship' }}

      # Install what your agent needs here. Save no cache: this event runs as the default branch.

      - uses: OWNER/bulwark/integrations/github/commands@COMMIT
        with:
          step: run
          request: ${{ needs.read.outputs.request }}

  # The same for `fix pr`, which pushes a branch and opens a pull request.
  ship:
    needs: read
    if: needs.read.outputs.job == 'ship'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: write
      pull-requests: write
    steps: *run

  # Checks out nothing, and takes what the agent printed as text.
  reply:
    needs: [read, run, ship]
    if: ${{ !cancelled() && needs.read.outputs.job != '' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      pull-requests: write
    steps:
      - uses: OWNER/bulwark@COMMIT
        with: { command: install }
      - uses: OWNER/bulwark/integrations/github/commands@COMMIT
        with:
          step: reply
          request: ${{ needs.read.outputs.request }}
