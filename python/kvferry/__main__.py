"""The `kvferry` command, which the package carries as a program."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "kvferry", ["kvferry", *sys.argv[1:]])


if __name__ == "__main__":
    main()
