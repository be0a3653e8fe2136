"""The experts' forward pass: grouped GEMMs and expert parallelism."""
