"""The swapped router: its options, and its part in one forward pass."""
