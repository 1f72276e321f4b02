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
      ships: ${{ steps.read.outputs.ships }}
      commit: ${{ steps.read.outputs.commit }}
      request: ${{ steps.read.outputs.request }}
    steps:
      - id: read
        uses: OWNER/bulwark/integrations/github/commands@COMMIT
        with: { step: read }

  # Runs the agent, with a token that can only read. Give it no other permission, and no secret that writes.
  run:
    needs: read
    if: needs.read.outputs.job == 'run'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: OWNER/bulwark@COMMIT
        with: { command: install, cache: true }
      - uses: actions/checkout@v5
        with:
          ref: ${{ needs.read.outputs.commit }}
          persist-credentials: false

      # Install what your agent needs here. Save no cache: this event runs as the default branch.

      - uses: OWNER/bulwark/integrations/github/commands@COMMIT
        with:
          step: run
          request: ${{ needs.read.outputs.request }}

  # Takes what the agent's job left as data. Add no checkout and no cache here.
  reply:
    needs: [read, run]
    if: ${{ !cancelled() && needs.read.outputs.ships == 'false' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      pull-requests: write
    steps: &reply
      - uses: OWNER/bulwark/integrations/github/commands@COMMIT
        with:
          step: reply
          request: ${{ needs.read.outputs.request }}

  # The same for `fix pr`, which also commits the fixes' files through the API, and opens a pull request.
  ship:
    needs: [read, run]
    if: ${{ !cancelled() && needs.read.outputs.ships == 'true' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      pull-requests: write
    steps: *reply
