# Copy to .github/workflows/. It asks whether a pull request's requirements.txt, which pins vLLM, is slower than the base's.
name: perf-gate
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest # for a real model, a GPU runner of your own
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          path: candidate
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build an environment for each side
        run: |
          for side in base candidate; do
            python -m venv "$side/.venv"
            "$side/.venv/bin/pip" install --requirement "$side/requirements.txt"
          done
          pip install "${{ vars.LLM_BENCH_SOURCE }}" # a wheel or a git URL
      - name: Measure both in turn
        # A failed run is for the gate to report.
        continue-on-error: true
        run: >-
          llm-bench --config-dir candidate/benchmarks --config-name perf_gate -m output_dir=gate
          backend.python=base/.venv/bin/python,candidate/.venv/bin/python 'repeat=range(5)'
      - name: Gate
        run: llm-bench compare gate --by backend.python --tolerance 5%
      - name: Show the verdict
        if: always()
        run: cat gate/comparison.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v5
        if: always()
        with:
          name: perf-gate
          path: gate
