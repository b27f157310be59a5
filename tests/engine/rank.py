"""One rank of a test job, which meets the others through a file and talks on loopback only."""

import atexit
import contextlib
import json
import sys
import time
from pathlib import Path

from torchbounds.cli import main
from torchbounds.devices import HOST
from torchbounds.engine import ranks


def gloo_workers():
    count = 0
    for name in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just ended.
            count += "gloo_runloop" in (name / "comm").read_text()
    return count


def report_workers():
    deadline = time.monotonic() + 20
    while gloo_workers() and time.monotonic() < deadline:  # An ended thread stays listed a moment.
        time.sleep(0.01)
    print(f"gloo workers: {gloo_workers()}", file=sys.stderr)


if __name__ == "__main__":
    atexit.register(report_workers)  # Registered first, so it runs last.
    with ranks.joined(HOST, f"file://{sys.argv[1]}"):
        for command in json.loads(sys.argv[2]):
            try:
                main(command)
            except SystemExit as done:
                if done.code:
                    raise
    print(f"gloo workers: {gloo_workers()}", file=sys.stderr)
