name: Bulwark commands
description: The steps of bulwark-commands.yml, the workflow that answers `/bulwark` comments.

inputs:
  step:
    description: "`read`, `run` or `reply`. Each belongs in a job of its own, with only the permissions that it needs."
    required: true
  request:
    description: For `run` and `reply`, the output of `read`.
  token:
    description: The token that reads permissions, comments, and opens the pull request of `fix pr`.
    default: ${{ github.token }}

outputs:
  job:
    description: "`run`; `ship`, if it needs to write; or nothing, if there is nothing to run."
    value: ${{ steps.step.outputs.job }}
  commit:
    description: The pull request's head, as it was when the command was accepted.
    value: ${{ steps.step.outputs.commit }}
  request:
    description: The command, checked and parsed, as JSON.
    value: ${{ steps.step.outputs.request }}

runs:
  using: composite
  steps:
    # There is none if the job that runs the agent failed early, and the reply says so.
    - if: inputs.step == 'reply'
      continue-on-error: true
      uses: actions/download-artifact@v5
      with:
        name: bulwark-command
        path: ${{ runner.temp }}/bulwark-command
    - id: step
      shell: bash
      env:
        INPUT_STEP: ${{ inputs.step }}
        INPUT_REQUEST: ${{ inputs.request }}
        # The agent can read its ancestors' variables, so of the runs only that of `fix pr` has the token.
        INPUT_TOKEN: ${{ (inputs.step != 'run' || fromJSON(inputs.request).name == 'fix pr') && inputs.token || '' }}
      run: python3 -I "$GITHUB_ACTION_PATH/commands.py"
    - if: ${{ !cancelled() && inputs.step == 'run' }}
      uses: actions/upload-artifact@v4
      with:
        name: bulwark-command
        path: ${{ runner.temp }}/bulwark-command
        retention-days: 1
        overwrite: true
