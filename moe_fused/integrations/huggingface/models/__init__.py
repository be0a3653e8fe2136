"""What the original routers of transformers compute, and how to find and validate them."""
