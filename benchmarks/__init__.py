"""Measures tffrun. Run each with `python -m benchmarks.NAME` from the checkout."""
