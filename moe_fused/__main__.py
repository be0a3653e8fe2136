"""`python -m moe_fused`."""

import sys

from moe_fused.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
