"""A keeper's last act, as a program: end all its descendants, and remove its folder.

The keeper turns into this by exec, which ends its other threads first. One that is still starting Ray would make new
processes, or hold the GIL for half a minute while it waits for a killed one.
"""

import contextlib
import os
import shutil
import sys
import time

import psutil


def main(home: str, code: str) -> None:
    """The process still adopts its orphans, so nothing escapes by losing its parent."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(home, ignore_errors=True)
    sys.exit(int(code))


if __name__ == "__main__":
    main(*sys.argv[1:])
