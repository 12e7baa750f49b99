"""The speed and memory targets. Run one at a time, on a quiet machine: python -m benchmarks.NAME"""
