"""The command line, straight from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "harness"))

from kernelcup.cli.main import main

if __name__ == "__main__":
    main()
