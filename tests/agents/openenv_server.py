"""A counting game on OpenEnv's own server. Its argument is a listening socket's descriptor."""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Add(Action):
    amount: int


class Total(Observation):
    text: str
    total: int
    amounts: list[int]


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, goal=5):
        self.total, self.goal = 0, goal
        return Total(text=f"reach {goal}, seed {seed}", total=0, amounts=[1, 2])

    def step(self, action, timeout_s=None):
        if action.amount < 0:
            raise ValueError("the counter broke")
        self.total += action.amount
        won = self.total == self.goal
        shown = {"text": f"at {self.total}", "total": self.total, "amounts": [1, 2, 3]}
        return Total(**shown, reward=1.0 if won else None, done=won)

    @property
    def state(self):
        return State()


app = create_fastapi_app(Counter, Add, Total, max_concurrent_envs=3)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
