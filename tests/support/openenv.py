"""A real OpenEnv server, in the virtual environment that `make integrations` makes for it."""

import contextlib
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).resolve().parents[2]


@contextlib.contextmanager
def openenv_server():
    """Yields its URL."""
    python, script = ROOT / ".tools/openenv/bin/python", ROOT / "tests/agents/openenv_server.py"
    if not python.exists():
        pytest.skip("OpenEnv is not installed: run `make integrations`")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen([python, script, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        httpx.get(f"{url}/health", trust_env=False, timeout=300).raise_for_status()
        yield url
    finally:
        server.kill()
        server.wait()
