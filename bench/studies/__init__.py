"""Training experiments that ask whether the Fisher–Rao projection and the Takagi loss help."""
