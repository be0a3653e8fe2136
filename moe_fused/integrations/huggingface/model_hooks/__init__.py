"""Hooks on the model around its routers, which carry masks in and losses, statistics and selections out."""
