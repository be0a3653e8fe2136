"""Measurement: case_runner.py times one case, workers.py schedules many, and results.py saves the results."""
