"""The tasks of a `verifiers` environment as a table."""

import hashlib
import json
import subprocess
import tempfile
from pathlib import Path

from common import verifiers_env
from common.config.data import Rows
from common.config.environment import EnvironmentConfig
from common.errors import InputError
from learner.data.tables import DatasetRow, Table

_SHOWN_CHARACTERS = 2000


class VerifiersTasks(Table):
    def __init__(self, environment: EnvironmentConfig, source: Rows) -> None:
        self.name = str(environment.verifiers)
        taskset = {**environment.args.get("taskset", {}), **source.options}
        order = {"name": self.name, "settings": {**environment.args, "taskset": taskset}}
        with tempfile.NamedTemporaryFile(prefix="rollstream-tasks-") as file:
            listing = subprocess.run(
                [environment.python, "-P", verifiers_env.__file__],
                input=json.dumps({"file": file.name, "selection": source.verifiers, **order}),
                cwd=environment.folder if environment.folder and Path(environment.folder).is_dir() else None,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if listing.returncode:
                raise InputError(listing.stderr.strip()[-_SHOWN_CHARACTERS:])
            data = file.read()
        self._lines = data.splitlines()
        if not self._lines:
            raise InputError(f"no task of '{self.name}' is selected")
        self.fingerprint = hashlib.sha256(data).hexdigest()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> tuple[str, DatasetRow]:
        row = json.loads(self._lines[index])
        return f"{self.name}:task {json.loads(row['verifiers_task'])['idx']}", row
