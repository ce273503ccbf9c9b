"""Runs the command line as `python -m gapsum`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a user's tokenizer.py would hide our package.
    if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parent.parent:
        del sys.path[0]

    from gapsum.cli import main

    sys.exit(main())
