"""The `essessey` command, which is also `python -m essessey_sync`."""

import sys

from essessey_sync.cli.command import run


def main() -> int:
    return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
