"""The implementation of `--model`, which needs transformers."""
