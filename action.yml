name: untrojan
description: Scan image models for backdoors, and fail the job on a finding.
inputs:
  models:
    description: Model files, folders or Hugging Face names, one a line.
    required: true
  images:
    description: A few hundred clean images, as a folder or a zip, Parquet or .npz file.
    required: true
  accept:
    description: A file of waivers, from untrojan accept.
  self-test:
    description: Also plant test backdoors in copies of each model, and scan those.
    default: "false"
  options:
    description: Further options of untrojan scan, quoted as in a shell. Nothing in them is expanded.
  out:
    description: The folder that gets the reports and untrojan.sarif.
    default: untrojan-reports
  upload:
    description: Send the alerts to code scanning, which needs the permission security-events write.
    default: "false"
outputs:
  status:
    description: The scan's exit status. 0 is nothing found or all waived, 1 a finding, 2 an error and 3 inconclusive.
    value: ${{ steps.scan.outputs.status }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.14"
        update-environment: false
    - name: Install untrojan
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/untrojan"
        "$RUNNER_TEMP/untrojan/bin/pip" install --quiet torch torchvision --index-url https://download.pytorch.org/whl/cpu
        "$RUNNER_TEMP/untrojan/bin/pip" install --quiet "${GITHUB_ACTION_PATH}[peft,onnx,keras,heic]"
    - id: scan
      name: Scan
      shell: bash
      env: # and not in the script, where a file's name could run as code
        INPUT_MODELS: ${{ inputs.models }}
        INPUT_IMAGES: ${{ inputs.images }}
        INPUT_ACCEPT: ${{ inputs.accept }}
        INPUT_SELF_TEST: ${{ inputs.self-test }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_OUT: ${{ inputs.out }}
      run: '"$RUNNER_TEMP/untrojan/bin/python" "$GITHUB_ACTION_PATH/action/scan.py"'
    - name: Upload the alerts
      if: ${{ !cancelled() && inputs.upload == 'true' && steps.scan.outputs.open-alerts }}
      uses: github/codeql-action/upload-sarif@v4
      with:
        sarif_file: ${{ steps.scan.outputs.open-alerts }}
