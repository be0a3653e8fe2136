"""Reporting: goals.py evaluates results, tables.py and docs.py format them, and command.py is the entry point."""
