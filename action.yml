name: Bulwark
description: Runs `bulwark gate` or `bulwark check`, and keeps the report as one comment on the pull request.

inputs:
  command:
    description: "`gate`, `check`, or `install`, which only puts `bulwark` on PATH."
    default: gate
  target:
    description: The folder with the bulwark.toml.
    default: .
  base:
    description: For `gate`, a branch, a tag or a commit. By default, what the pull request or the push builds on.
  traffic:
    description: For `gate`, a file of real tasks.
  strict:
    description: For `gate`, whether WARNING fails the job too.
    default: "false"
  baseline:
    description: For `check`, a baseline other than the target's resilience-baseline.json.
  args:
    description: Any other flags. They are split at white space, and nothing in them is expanded.
  comment:
    description: Whether to keep the report as a comment. That needs the permission `pull-requests` to be `write`.
    default: "true"
  token:
    description: The token that comments.
    default: ${{ github.token }}
  slack-webhook:
    description: A Slack webhook's URL, for a summary.
  discord-webhook:
    description: A Discord webhook's URL, for a summary.
  program:
    description: A `bulwark` that is already installed, by path or by name. Without it the action builds its own.

outputs:
  exit-code:
    description: Bulwark's exit code. An INCONCLUSIVE `gate` gives 2 and an inconclusive `check` 1, each with its report.
    value: ${{ steps.run.outputs.exit-code }}
  junit:
    description: The path of the JUnit report, if there was a verdict.
    value: ${{ steps.run.outputs.junit }}
  markdown:
    description: The path of the Markdown report, if there was a verdict.
    value: ${{ steps.run.outputs.markdown }}

# Inputs reach the script only as variables, so that no shell parses them.
runs:
  using: composite
  steps:
    - id: plan
      shell: bash
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_PROGRAM: ${{ inputs.program }}
        PULL_REQUEST: ${{ github.event.pull_request.number }}
        HEAD_REPOSITORY: ${{ github.event.pull_request.head.repo.full_name }}
      run: bash "$GITHUB_ACTION_PATH/integrations/github/action.sh" plan

    - id: cached
      if: inputs.program == ''
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/bulwark-program
        key: ${{ steps.plan.outputs.program-key }}
    - shell: bash
      env:
        INPUT_PROGRAM: ${{ inputs.program }}
      run: bash "$GITHUB_ACTION_PATH/integrations/github/action.sh" install
    # Saved now, before a target can touch it, and whatever the verdict.
    - if: inputs.program == '' && steps.cached.outputs.cache-hit != 'true'
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/bulwark-program
        key: ${{ steps.plan.outputs.program-key }}

    - if: inputs.command == 'gate'
      uses: actions/cache/restore@v5
      with:
        path: .bulwark
        key: ${{ steps.plan.outputs.runs-key }}
        restore-keys: ${{ steps.plan.outputs.runs-prefix }}
    - id: run
      if: inputs.command != 'install'
      shell: bash
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_TRAFFIC: ${{ inputs.traffic }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_COMMENT: ${{ inputs.comment }}
        # An agent can read its ancestors' variables, so for a fork these are never set.
        INPUT_TOKEN: ${{ steps.plan.outputs.trusted && inputs.token || '' }}
        INPUT_SLACK: ${{ steps.plan.outputs.trusted && inputs.slack-webhook || '' }}
        INPUT_DISCORD: ${{ steps.plan.outputs.trusted && inputs.discord-webhook || '' }}
        TRUSTED: ${{ steps.plan.outputs.trusted }}
        EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
        PULL_REQUEST: ${{ github.event.pull_request.number }}
      run: bash "$GITHUB_ACTION_PATH/integrations/github/action.sh" run
    - if: inputs.command == 'gate' && steps.run.outputs.markdown != ''
      uses: actions/cache/save@v5
      with:
        path: .bulwark
        key: ${{ steps.plan.outputs.runs-key }}

    # Last, so that a blocked change is in the trend too.
    - if: inputs.command != 'install'
      shell: bash
      env:
        EXIT_CODE: ${{ steps.run.outputs.exit-code }}
      run: exit "$EXIT_CODE"
