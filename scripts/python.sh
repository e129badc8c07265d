#!/bin/sh
# Run the arguments with a Python that is new enough: $PYTHON if it is set. On macOS `python3` is often 3.9.
fits='import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))'
if [ -n "${PYTHON:-}" ]; then
    "$PYTHON" -c "$fits" 2> /dev/null && exec "$PYTHON" "$@"
else
    for python in .venv/bin/python python3 python3.13 python3.12 python3.11 python3.14 python; do
        "$python" -c "$fits" 2> /dev/null && exec "$python" "$@"
    done
fi
echo "setup: found no Python 3.11 to 3.14. Install one, or name it: make PYTHON=/path/to/python" >&2
exit 2
