# Checks every pull request's entries on a hosted runner. What needs a GPU is listed, and left to gate-gpu.
name: gate-cpu

on: pull_request

permissions:
  contents: read

concurrency:
  group: gate-cpu-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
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

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install the base's harness
        run: python -m pip install ./base

      - name: Allow the user namespaces that confine an entry
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0

      - name: Gate
        working-directory: change
        run: >-
          kernelcup gate --base "$BASE" --device cpu --require-sandbox --allow-unverified
          --summary "$GITHUB_STEP_SUMMARY" --junit "$RUNNER_TEMP/gate.xml"

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: gate-cpu
          path: ${{ runner.temp }}/gate.xml
