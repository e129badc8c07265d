"""How many threads a role takes when nobody has set `OMP_NUM_THREADS`.

Each rank and engine holds a locked file in the user's cache folder, which Compose's containers share.
So a role can count the others that run on its cores.
"""

import atexit
import contextlib
import fcntl
import hashlib
import os
import socket
import sys
from pathlib import Path
from typing import Literal

from common.cgroups import cpu_quota
from rollstream.launch.shares import count_cores

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
"""The same in all containers of a machine."""


class Threads:
    """Make it before torch is imported, and call `take_share` once the other roles have had time to start."""

    def __init__(self, role: Literal["learner", "generator", "reward", "teacher"]) -> None:
        self._role, self._host = role, socket.gethostname()
        self._chosen = bool(os.environ.get("OMP_NUM_THREADS"))
        if not self._chosen:
            os.environ.pop("OMP_NUM_THREADS", None)  # OpenMP complains of an empty value
            # A role that joins later needs the cores on which idle threads would otherwise spin.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        self._folder, self._cores = cache / "rollstream" / "roles", _name_of_cores()
        with contextlib.suppress(OSError):  # without a cache folder, a role counts only itself
            self._neighbours()
            if role in ("learner", "generator"):  # a reward worker mostly waits
                self._announce()
        self._is_announced = role != "teacher"
        """A teacher counts only once it has joined a run, since many runs have no use for it."""

    def take_share(self, taking_turns: bool = False) -> None:
        """Set the thread count. With `taking_turns` (on-policy), only roles of one kind divide the cores."""
        if not self._is_announced:
            self._is_announced = True
            with contextlib.suppress(OSError):
                self._announce()
        if self._chosen:
            return
        hosts = [host for role, host in self._neighbours() if role == self._role or not taking_turns]
        threads = count_cores() / max(len(hosts), 1)
        if quota := cpu_quota():  # only roles in this container share it
            threads = min(threads, quota / max(hosts.count(self._host), 1))
        os.environ["OMP_NUM_THREADS"] = str(count := max(int(threads), 1))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(count)

    def _announce(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{self._cores} {self._role} {os.getpid()} {self._host}"
        # Locked under another name, or a role that starts at the same moment could take it for stale.
        new = path.with_name(f"new {path.name}")
        fcntl.flock(os.open(new, os.O_CREAT | os.O_WRONLY, 0o644), fcntl.LOCK_EX)
        new.rename(path)
        atexit.register(path.unlink, missing_ok=True)

    def _neighbours(self) -> list[tuple[str, str]]:
        """The role and host of each live process on these cores, this one too. Removes stale lock files."""
        found = []
        for path in self._folder.glob(f"{self._cores} *"):
            with contextlib.suppress(OSError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
                except BlockingIOError:
                    _, role, _, host = path.name.split(" ", 3)
                    found.append((role, host))
        return found


def _name_of_cores() -> str:
    """Equal for processes that may run on the same cores of the same machine."""
    if sys.platform == "linux" and _BOOT_ID.exists():
        cores = f"{_BOOT_ID.read_text()} {sorted(os.sched_getaffinity(0))}"
    else:
        cores = socket.gethostname()
    return hashlib.sha256(cores.encode()).hexdigest()[:12]
