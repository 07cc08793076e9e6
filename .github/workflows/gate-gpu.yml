# Judges and times a pull request's entries on a self-hosted runner with the label `gpu`.
# Set the repository variable GPU_RUNNER to `true` once there is one.
name: gate-gpu

on: pull_request

permissions:
  contents: read

concurrency:
  group: gate-gpu-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  gate:
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    env:
      BASE: ${{ github.event.pull_request.base.sha }}
    steps:
      - name: Check out the base, whose harness judges
        uses: actions/checkout@v6
        with:
          ref: ${{ env.BASE }}
          path: base
          persist-credentials: false

      - name: Check out the change
        uses: actions/checkout@v6
        with:
          path: change
          fetch-depth: 0
          persist-credentials: false

      - name: Install the base's harness
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install ./base

      - name: Gate
        working-directory: change
        run: >-
          "$RUNNER_TEMP/venv/bin/kernelcup" gate --base "$BASE" --device cuda --require-sandbox
          --summary "$GITHUB_STEP_SUMMARY" --junit "$RUNNER_TEMP/gate.xml"

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: gate-gpu
          path: ${{ runner.temp }}/gate.xml
