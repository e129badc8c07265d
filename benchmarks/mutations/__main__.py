import argparse
import sys
import tempfile
from pathlib import Path

from .breaks import BREAKS, Break
from .trial import Copy, NoVerdict, unmatched


def count_caught(breaks: dict[str, Break], verbose: bool) -> int:
    with tempfile.TemporaryDirectory(prefix="rollstream-mutations-") as folder:
        copy, caught = Copy(Path(folder)), 0
        if faults := unmatched(copy.root, breaks):
            raise NoVerdict("\n".join(["Update benchmarks/mutations/breaks.py.", *faults]))
        print("Running the tests without a break.", file=sys.stderr)
        copy.check_unbroken(change.test for change in breaks.values())
        for name, change in breaks.items():
            failure = copy.failure(change)
            caught += failure is not None
            print(f"{'MISSED' if failure is None else 'caught'}  {name}", flush=True)
            if failure and verbose:
                print(failure, file=sys.stderr)
    return caught


def main() -> None:
    parser = argparse.ArgumentParser(description="Break a copy of the source, and see that a test notices.")
    parser.add_argument("names", nargs="*", help="breaks to try (default: all)")
    parser.add_argument("--verbose", action="store_true", help="show how each test fails")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BREAKS):
        parser.error(f"no break is called {min(unknown)}; there are {', '.join(BREAKS)}")
    breaks = {name: BREAKS[name] for name in arguments.names or BREAKS}
    try:
        caught = count_caught(breaks, arguments.verbose)
    except NoVerdict as error:
        sys.exit(str(error))
    print(f"{caught} of {len(breaks)} breaks caught.")
    sys.exit(caught < len(breaks))


if __name__ == "__main__":
    main()
