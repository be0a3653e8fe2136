"""Loading and exporting swapped models and their adapters."""
