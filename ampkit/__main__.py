"""`python -m ampkit` is `ampkit-train`."""

import sys

from ampkit.cli.train import main

if __name__ == "__main__":
    sys.exit(main())
