name: Bulwark commands
description: The steps of bulwark-commands.yml, the workflow that answers `/bulwark` comments.

inputs:
  step:
    description: "`read`, `run` or `reply`. Each belongs in a job of its own, with only the permissions that it needs."
    required: true
  request:
    description: For `run` and `reply`, the output of `read`.
  token:
    description: For `read` and `reply`, the token that reads permissions, comments, and opens the pull request of `fix pr`.
    default: ${{ github.token }}

outputs:
  job:
    description: "`run`, or nothing if there is nothing to run."
    value: ${{ steps.step.outputs.job }}
  ships:
    description: Whether `reply` is to push a branch, for which it needs `contents` to be `write`.
    value: ${{ steps.step.outputs.ships }}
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
        INPUT_TOKEN: ${{ inputs.step != 'run' && inputs.token || '' }}
      run: python3 -I "$GITHUB_ACTION_PATH/commands.py"
    - if: ${{ !cancelled() && inputs.step == 'run' }}
      uses: actions/upload-artifact@v4
      with:
        name: bulwark-command
        path: ${{ runner.temp }}/bulwark-command
        retention-days: 1
        overwrite: true
