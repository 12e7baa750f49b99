# Copy to .github/workflows/. It asks whether a pull request's requirements.txt, which pins vLLM, is slower than the base's.
# It needs your config in benchmarks/perf_gate.yaml (examples/perf_gate.yaml is a start), and the repository variable
# LLM_BENCH_SOURCE.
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
      - name: Gate
        run: >-
          llm-bench gate backend.python=base/.venv/bin/python,candidate/.venv/bin/python
          --config-dir candidate/benchmarks --config-name perf_gate --tolerance 5% --budget-s 1200 output_dir=gate
      - name: Show the verdict
        if: always()
        run: cat gate/comparison.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v5
        if: always()
        with:
          name: perf-gate
          path: gate
