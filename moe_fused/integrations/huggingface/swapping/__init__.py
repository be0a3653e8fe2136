"""`swap_routers`, and what it records in the model's config."""
