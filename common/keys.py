"""Where things are in Redis: the name of every key."""

from dataclasses import dataclass

DEFAULT_REDIS_URL = "redis://localhost:6379"
DEFAULT_RUN = "default"


def lease_key(name: str) -> str:
    """Holds the run id and incarnation of the live learner of the run called `name`."""
    # The braces keep all keys of a run in one slot of a cluster, as scripts require.
    return f"rollstream:{{{name}}}:lease"


@dataclass(frozen=True)
class Keys:
    name: str
    run_id: str

    def _key(self, suffix: str) -> str:
        return f"rollstream:{{{self.name}}}:{self.run_id}:{suffix}"

    @property
    def pattern(self) -> str:
        return self._key("*")

    @property
    def lease(self) -> str:
        return lease_key(self.name)

    @property
    def settings(self) -> str:
        return self._key("settings")

    @property
    def settings_stamp(self) -> str:
        """Changes when the settings do, and is cheap to poll."""
        return self._key("settings-stamp")

    @property
    def finished(self) -> str:
        return self._key("finished")

    @property
    def status(self) -> str:
        return self._key("status")

    @property
    def room(self) -> str:
        """Written only to learn whether Redis is full."""
        return self._key("room")

    @property
    def seeds(self) -> str:
        return self._key("seeds")

    @property
    def workers(self) -> str:
        return self._key("workers")

    @property
    def departures(self) -> str:
        """A list of the last words of workers that have ended with an error."""
        return self._key("departures")

    def last_cause(self, stamp: str) -> str:
        """The departure that ended the last learner with these settings."""
        return self._key(f"last-cause:{stamp}")

    @property
    def tasks(self) -> str:
        return self._key("tasks")

    @property
    def evaluation_tasks(self) -> str:
        return self._key("evaluation-tasks")

    @property
    def rollouts(self) -> str:
        return self._key("rollouts")

    @property
    def scored(self) -> str:
        return self._key("scored")

    @property
    def streams(self) -> list[str]:
        return [self.tasks, self.evaluation_tasks, self.rollouts, self.scored]

    @property
    def places(self) -> str:
        """A hash from each task id to the stream entry that holds it now."""
        return self._key("places")

    @property
    def submissions(self) -> str:
        return self._key("submissions")

    def receipt(self, submission: str) -> str:
        return self._key(f"receipt:{submission}")

    def weights(self, *parts: str | int) -> str:
        """A key of the weight channel."""
        return self._key(":".join(map(str, ("weights", *parts))))
