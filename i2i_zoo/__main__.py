import sys

from i2i_zoo.cli import main

if __name__ == "__main__":
    sys.exit(main())
