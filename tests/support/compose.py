"""Compose's own reading of our files, and its services as local processes. No Docker engine is needed."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rollstream.launch.private_redis import find_server
from tests.support.ports import free_port
from tests.support.waiting import wait_for

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def _program():
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]):
            answer = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if answer.returncode == 0 and not answer.stdout.startswith("1."):
                return command
    return None


def compose_config(folder, *files, **variables):
    """Run `compose config` as a user would whose .env holds these files and variables."""
    if not _program():
        pytest.skip("Docker Compose is not installed")
    variables = {
        "ROLLSTREAM_PROJECT": folder,
        "COMPOSE_FILE": ":".join(files or ["compose.yaml"]),
        **variables,
    }
    env_file = folder / "compose.env"
    env_file.write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    return subprocess.run(
        [*_program(), "--env-file", env_file, "config", "--format", "json"],
        cwd=ROOT,
        env={name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ},
        capture_output=True,
        text=True,
    )


def services(folder, *files, **variables):
    result = compose_config(folder, *files, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def image_instruction(name):
    """The argument of the Dockerfile's last instruction of this name."""
    return re.findall(rf"^{name} (.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[-1]


class LocalCompose:
    """Starts resolved services here, with folders for their volumes and loopback for their network."""

    def __init__(self, folder):
        self.folder, self.processes, self._contexts = folder, {}, {}
        self.port, self.tls_port = free_port(), free_port()
        self.programs = folder / "bin"
        self.programs.mkdir(parents=True)
        # What Redis's image has on its path.
        self._script("docker-entrypoint.sh", 'exec "$@"')
        self._script("redis-server", f'exec "{find_server()}" "$@" --bind 127.0.0.1 --port {self.port}')
        if client := shutil.which("redis-cli") or shutil.which("valkey-cli"):
            self._script("redis-cli", f'exec "{client}" -p {self.port} "$@"')
        else:
            ping = f"import sys, redis; redis.Redis('127.0.0.1', {self.port}, password=sys.argv[1]).ping()"
            self._script("redis-cli", f'"{sys.executable}" -c "{ping}" "$REDISCLI_AUTH" && echo PONG')

    def _script(self, name, line):
        (self.programs / name).write_text(f"#!/bin/sh\n{line}\n")
        (self.programs / name).chmod(0o755)

    def start(self, name, service):
        paths = {"/tmp": self.folder / name}
        for volume in service["volumes"]:
            source = Path(volume["source"])
            paths[volume["target"]] = source if volume["type"] == "bind" else self.folder / "volumes" / source
        for path in paths.values():
            path.mkdir(parents=True, exist_ok=True)

        def local(text):
            text = text.replace("$$", "$").replace("@redis:6379", f"@127.0.0.1:{self.port}")
            text = text.replace("--tls-port 6380", f"--tls-port {self.tls_port}")
            return re.sub(rf"(?<![\w/])({'|'.join(paths)})\b", lambda found: str(paths[found[0]]), text)

        search_path = [self.programs, Path(sys.executable).parent, os.environ["PATH"]]
        environment = {
            key: local(value) for key, value in service["environment"].items() if value is not None
        }
        environment.update(PATH=os.pathsep.join(map(str, search_path)), HOME=str(self.folder))
        environment["PYTHONPATH"] = str(ROOT)  # this checkout, whichever one is installed
        is_role = "build" in service
        context = {"env": environment, "cwd": paths[image_instruction("WORKDIR") if is_role else "/data"]}
        entrypoint = json.loads(image_instruction("ENTRYPOINT")) if is_role else ["docker-entrypoint.sh"]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*entrypoint, *map(local, service["command"])],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **context,
            )
        kind, check = service["healthcheck"]["test"]
        assert kind == "CMD-SHELL"
        self._contexts[name] = {"args": ["sh", "-c", local(check)], **context}

    def healthy(self, name):
        return subprocess.run(**self._contexts[name], capture_output=True).returncode == 0

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait(self, condition, what):
        """Wait for the condition, and fail at once with the log of any service that fails."""

        def checked():
            for name, process in self.processes.items():
                assert process.poll() in (None, 0), f"{name} failed:\n{self.log(name)[-4000:]}"
            return condition()

        return wait_for(checked, what, timeout=400)

    def down(self):
        for process in self.processes.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
