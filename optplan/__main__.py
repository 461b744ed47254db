"""Runs the command line as `python -m optplan`."""

import sys

from optplan.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
