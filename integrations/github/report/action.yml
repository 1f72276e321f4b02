name: Bulwark report
description: The step of bulwark-report.yml, which posts what a run of `gate` or `check` found. It runs nothing of the change.

inputs:
  token:
    description: The token that downloads the reports and comments. It needs `actions` to be `read`, and `pull-requests` to be `write`.
    default: ${{ github.token }}
  slack-webhook:
    description: A Slack webhook's URL, for a summary.
  discord-webhook:
    description: A Discord webhook's URL, for a summary.

runs:
  using: composite
  steps:
    - if: github.event_name == 'workflow_run' && github.event.workflow_run.head_repository.id == github.event.workflow_run.repository.id
      uses: actions/download-artifact@v5
      with:
        pattern: bulwark-report-*
        merge-multiple: true
        path: ${{ runner.temp }}/bulwark-reports
        run-id: ${{ github.event.workflow_run.id }}
        github-token: ${{ inputs.token }}
    - shell: bash
      env:
        INPUT_TOKEN: ${{ inputs.token }}
        SLACK_WEBHOOK_URL: ${{ inputs.slack-webhook }}
        DISCORD_WEBHOOK_URL: ${{ inputs.discord-webhook }}
      run: python3 -I "$GITHUB_ACTION_PATH/report.py"
