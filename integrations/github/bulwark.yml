# Gates each pull request. Copy it to .github/workflows/, and replace OWNER/bulwark@COMMIT.
# It runs the change's code, so give it no permission and no secret that writes. bulwark-report.yml posts its report.
name: bulwark

on:
  pull_request:
  # A run on the default branch fills the caches that every pull request starts from: the program, and the trend.
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: bulwark-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with: { fetch-depth: 0, persist-credentials: false }

      # Install what your agent needs here.

      - id: bulwark
        uses: OWNER/bulwark@COMMIT
        with:
          command: gate
          target: .
          # traffic: production.jsonl
      - if: ${{ !cancelled() && steps.bulwark.outputs.junit != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: bulwark-junit
          path: ${{ steps.bulwark.outputs.junit }}
          overwrite: true
