"""`python -m tensorkeep`: the command, with fsspec's drivers for URLs."""

from __future__ import annotations

import os
import signal
import sys

from tensorkeep import _core
from tensorkeep._io._urls import resolve_url

_FAILED = 2


def main() -> int:
    try:
        return _core.run_command([os.fsencode(word) for word in sys.argv[1:]], resolve_url)
    except ImportError as error:
        print(f"tensorkeep: a URL needs fsspec and its scheme's driver: {error}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
