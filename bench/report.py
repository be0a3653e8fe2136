"""The benchmark's command: `python bench/report.py --help`. Its code is in the package report/."""

import sys

from report.command import main

if __name__ == "__main__":
    sys.exit(main())
