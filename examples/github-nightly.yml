# Copy to .github/workflows/. Each night it measures the default branch, compares it with the baseline that the
# repository keeps, and adds it to the history. It needs what github-workflow.yml needs. To start, and whenever you accept
# a new level, commit a night's baseline.json as benchmarks/baseline.json.
name: nightly-benchmark
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
concurrency: nightly-benchmark
jobs:
  measure:
    runs-on: ubuntu-latest # use one machine of your own: hosted runners differ from night to night
    timeout-minutes: 120
    env:
      NIGHT: ${{ github.run_number }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install --requirement requirements.txt "${{ vars.LLM_BENCH_SOURCE }}"
      - name: Fetch the earlier nights
        uses: actions/cache/restore@v4
        with:
          path: nights
          key: llm-bench-nights-${{ env.NIGHT }}
          restore-keys: llm-bench-nights-
      - name: Measure
        run: >-
          llm-bench --config-dir benchmarks --config-name perf_gate -m "repeat=range(5)"
          "tags.commit=$GITHUB_SHA" output_dir=tonight
      - name: Add it to the history
        if: ${{ !cancelled() && hashFiles('tonight/baseline.json') != '' }}
        run: |
          mkdir -p nights
          cp tonight/baseline.json "nights/$NIGHT.json"
          llm-bench history nights --output history > history.txt
          sed 's/^/    /' history.txt >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the nights
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: nights
          key: llm-bench-nights-${{ env.NIGHT }}
      - name: Compare with the baseline
        if: ${{ hashFiles('benchmarks/baseline.json') != '' }}
        run: |
          status=0
          llm-bench compare benchmarks/baseline.json tonight --tolerance 10% || status=$?
          cat tonight/comparison.md >> "$GITHUB_STEP_SUMMARY"
          exit "$status"
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: nightly-benchmark
          path: |
            tonight
            history
            nights
