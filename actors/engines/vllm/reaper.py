"""A script that kills the processes named on its standard input, and their children, when that closes.

vLLM's engine core does not notice the death of its parent, and would hold its GPU for ever.
"""

import contextlib
import sys

import psutil


def main() -> None:
    # A `Process` remembers its start time, so a process id that has been reused is safe.
    processes = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(line)))
    for process in processes.copy():
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += process.children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    main()
