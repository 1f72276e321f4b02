name: Bulwark
description: Runs `bulwark gate` or `bulwark check`, and leaves the report for bulwark-report.yml to post. Its job needs no token that writes.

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
    description: Whether bulwark-report.yml is to keep the report as a comment.
    default: "true"
  program:
    description: A `bulwark` that is already installed, by path or by name. Without it the action builds its own.
  cache:
    description: >-
      Whether to cache the program that it builds. By default it does for `gate` and `check`, and not for `install`.
      A change's code can write to caches, so leave it off in a job that has a token that writes.
  # These have a default so that one which is given shows, even if its secret is not set.
  token:
    description: Refused. It is an input of integrations/github/report.
    default: moved
  slack-webhook:
    description: Refused. It is an input of integrations/github/report.
    default: moved
  discord-webhook:
    description: Refused. It is an input of integrations/github/report.
    default: moved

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
        INPUT_CACHE: ${{ inputs.cache }}
        HAS_SECRET: ${{ inputs.token != 'moved' || inputs.slack-webhook != 'moved' || inputs.discord-webhook != 'moved' }}
      run: bash "$GITHUB_ACTION_PATH/integrations/github/action.sh" plan

    - id: cached
      if: steps.plan.outputs.program-key != ''
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/bulwark-program
        key: ${{ steps.plan.outputs.program-key }}
    - shell: bash
      env:
        INPUT_PROGRAM: ${{ inputs.program }}
      run: bash "$GITHUB_ACTION_PATH/integrations/github/action.sh" install
    # Saved now, before a target can touch it, and whatever the verdict.
    - if: steps.plan.outputs.program-key != '' && steps.cached.outputs.cache-hit != 'true'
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
        KEY: ${{ steps.plan.outputs.key }}
        EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
        PULL_REQUEST: ${{ github.event.pull_request.number }}
      run: bash "$GITHUB_ACTION_PATH/integrations/github/action.sh" run
    # A report that cannot be handed over does not change the verdict.
    - if: steps.run.outputs.handover != ''
      continue-on-error: true
      uses: actions/upload-artifact@v4
      with:
        name: bulwark-report-${{ steps.plan.outputs.key }}
        path: ${{ steps.run.outputs.handover }}
        retention-days: 7
        overwrite: true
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
