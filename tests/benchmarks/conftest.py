"""Lets these tests import the packages in bench/."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "bench"))  # not the root, where `kernels` would become importable
