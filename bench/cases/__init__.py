"""Benchmark cases: case.py defines the types, each feature's module lists cases, and registry.py collects them."""
