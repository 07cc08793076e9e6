name: kernelcup gate
description: Fails a pull request that makes a GPU kernel wrong or clearly slower.

inputs:
  base:
    description: What the change would be merged into. By default, the first parent of the merge commit.
    default: HEAD^1
  device:
    description: auto, cpu, cuda or cuda:N.
    default: auto
  threshold:
    description: The slowdown that is let through, in percent.
    default: "3"
  allow-unverified:
    description: Whether to pass what this runner cannot verify.
    default: "false"
  tasks:
    description: Folders of tasks besides tasks/ and the bundled ones, separated by colons.
    default: ""
  python:
    description: The Python that has the library's dependencies. kernelcup is installed into it.
    default: python
  working-directory:
    description: The checkout of the change.
    default: .

outputs:
  junit:
    description: The path of a JUnit report.
    value: ${{ steps.gate.outputs.junit }}

runs:
  using: composite
  steps:
    - name: Install kernelcup
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        # With `python -m pip`, a pip.py of the change's would run here, unconfined.
        pip() {
          "$PYTHON" -c 'import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_module("pip", run_name="__main__")' "$@"
        }
        # The library is tested with its own versions of these, so pip may add them but not replace them.
        pip list --format=freeze > "$RUNNER_TEMP/installed.txt"
        grep -iE '^(torch|(pytorch.)?triton|numpy|cuda.bindings)==' "$RUNNER_TEMP/installed.txt" > "$RUNNER_TEMP/kept.txt" || true
        if ! pip install --constraint "$RUNNER_TEMP/kept.txt" "$GITHUB_ACTION_PATH"; then
          needed=$(grep -oE '"(torch|triton|numpy|cuda-bindings)>=[0-9.]+' "$GITHUB_ACTION_PATH/pyproject.toml" | tr -d '"' | xargs)
          kept=$(xargs < "$RUNNER_TEMP/kept.txt")
          echo "::error::kernelcup could not be installed beside ${kept:-the library}, which stays as it is. It needs $needed."
          exit 2
        fi

    - name: Allow the user namespaces that confine an entry
      if: runner.environment == 'github-hosted'
      shell: bash
      # Not every image has the restriction, and the gate says so if it cannot confine an entry.
      run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 || true

    - name: Gate
      id: gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python }}
        BASE: ${{ inputs.base }}
        DEVICE: ${{ inputs.device }}
        THRESHOLD: ${{ inputs.threshold }}
        ALLOW_UNVERIFIED: ${{ inputs.allow-unverified }}
        KERNELCUP_TASKS: ${{ inputs.tasks }}
      run: |
        if [[ $BASE == 'HEAD^1' && $GITHUB_EVENT_NAME == pull_request* ]] &&
          [[ $(git rev-parse HEAD) != "$GITHUB_SHA" || $GITHUB_REF != refs/pull/*/merge ]]; then
          echo "::error::HEAD is not the pull request's merge commit. Check that out, or give 'base'."
          exit 2
        fi
        flags=(--base "$BASE" --device "$DEVICE" --threshold "$THRESHOLD" --require-sandbox)
        if [[ $ALLOW_UNVERIFIED == true ]]; then flags+=(--allow-unverified); fi
        junit=$RUNNER_TEMP/kernelcup-gate.xml
        echo "junit=$junit" >> "$GITHUB_OUTPUT"
        "$PYTHON" "$GITHUB_ACTION_PATH/runner.py" gate "${flags[@]}" --summary "$GITHUB_STEP_SUMMARY" --junit "$junit"
