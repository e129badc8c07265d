"""Issuing tasks whose images are slow to read, or large. With a real Redis, journal and web server."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import pytest

from common.connection import Closed, Connection
from common.keys import Keys
from common.messages import Settings
from learner.data.training import TrainingData
from learner.flow.dispatcher import Dispatcher
from learner.flow.lease import Lease
from learner.flow.ledger import Dropped, Ledger, Submitted
from learner.flow.state import State
from learner.policy.model_info import load_model_info
from learner.storage.journal import Journal
from tests.support.data_files import data_config
from tests.support.images import make_vision_model, png

KEYS, PATIENCE_S = Keys("default", "run"), 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.fixture
def site(monkeypatch):
    """While `open` is clear, it notes each request in `asked`, and keeps it waiting."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not server.open.is_set():
                server.asked.put(self.path)
            server.open.wait()
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(png(1))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.open, server.asked, server.status = threading.Event(), queue.Queue(), 200
        server.open.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.open.set()
        server.shutdown()


@pytest.fixture
def learner(redis_server, tmp_path, model, site):
    """Five rows, and room for three tasks."""
    rows = [
        {"prompt": "Q", "answer": n, "image": f"http://127.0.0.1:{site.server_port}/{n}"} for n in range(5)
    ]
    given = ["images.fetch_urls=true", "learner.groups_per_step=3", "algorithm.max_staleness=0"]
    config = data_config(tmp_path, rows, *given, model=model, shuffle=False, epochs=1)
    data = TrainingData(config, load_model_info(config.model))
    state = State(Ledger(config=config), Journal(tmp_path / "journal"))
    state.journal.begin_file(state.ledger)
    lease = Lease(Connection(redis_server.url), KEYS, "first", 600)
    settings = Settings(config=config, dtype="float32", context_length=99, stop_ids=[], files={})
    with ThreadPoolExecutor(1) as pool:
        dispatcher = Dispatcher(lease, state, data, settings)
        yield SimpleNamespace(state=state, data=data, dispatcher=dispatcher, pool=pool)
        site.open.set()
    state.journal.close()


def stuck_on_an_address(learner, site):
    site.open.clear()
    dispatching = learner.pool.submit(learner.dispatcher.dispatch)
    site.asked.get(timeout=PATIENCE_S)
    return dispatching


def test_the_ledger_goes_on_while_an_image_is_fetched_and_no_row_is_lost(learner, site):
    state, ledger = learner.state, learner.state.ledger
    submitted = learner.data.prepare({"prompt": "new", "answer": "new"}, "submitted")
    dispatching = stuck_on_an_address(learner, site)
    assert state.changed.acquire(blocking=False)
    state.commit(Submitted(id="a", prompts=[submitted]))  # it takes the slot of a row that is being read
    state.changed.release()
    site.open.set()
    dispatching.result(PATIENCE_S)

    def answers():
        return [group.task.prompt.answer for group in ledger.waiting.values()]

    assert answers() == ["new", 0, 1] and not ledger.submitted
    assert ledger.data_position["drawn"] == [2], "or a resume would leave out the third row"
    for expected in (2, 3, 4):
        assert not state.data_ended
        state.commit(Dropped(task_id=(last := str(ledger.issued)), reason="test"))
        ledger.retries.clear()
        learner.dispatcher.dispatch()
        assert answers()[-1] == expected and last not in ledger.waiting
    assert ledger.data_position["drawn"] == [5]


def test_a_stop_waits_for_one_failing_address_and_not_for_all(learner, site):
    site.status = 503
    dispatching = stuck_on_an_address(learner, site)
    learner.state.closing.set()
    site.open.set()
    with pytest.raises(Closed):
        dispatching.result(PATIENCE_S)
    assert learner.data.skipped == {"image_missing": 1} and not learner.state.ledger.issued


def test_large_tasks_are_sent_in_commands_that_redis_takes(learner, redis_server):
    learner.dispatcher.dispatch()
    (group, *_), lease = learner.state.ledger.waiting.values(), learner.dispatcher._lease
    image = group.task.prompt.images[0].model_copy(update={"data": os.urandom(9 * 2**20)})
    prompt = group.task.prompt.model_copy(update={"images": (image,)})
    tasks = (group.task.model_copy(update={"id": f"large-{n}", "prompt": prompt}) for n in range(5))
    with mock.patch.object(lease, "run", wraps=lease.run) as run:
        learner.dispatcher._send([group.model_copy(update={"task": task}) for task in tasks])
    assert [len(call.args[2]) // 3 for call in run.call_args_list] == [2, 2, 1]
    assert redis_server.client.xlen(KEYS.tasks) == 3 + 5
