import sys

from cute_kernels.bench.cli import main

if __name__ == "__main__":
    sys.exit(main())
