"""`i2i-zoo test`, from a checkout."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from i2i_zoo.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
