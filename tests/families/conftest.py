"""Many starts of vLLM in one test module. Nearly all of a start's cost is importing vLLM in new processes."""

import multiprocessing
from multiprocessing import forkserver
from unittest import mock

import pytest

from actors.engines.vllm.installation import import_vllm

_PRELOADED = ["vllm.v1.engine.core", "vllm.v1.worker.cpu_worker", "actors.engines.vllm.worker"]


@pytest.fixture(scope="module")
def quick_vllm_starts():
    """On a CPU, each engine core is forked from one process that has imported vLLM."""
    if import_vllm() != "cpu":
        yield
        return
    server = forkserver.ForkServer()  # Python's own belongs to `forked.py`
    server.set_forkserver_preload(_PRELOADED)
    with (
        mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process),
        mock.patch("vllm.v1.engine.utils.get_mp_context", lambda: multiprocessing.get_context("forkserver")),
        # vLLM looks at each new model class in a process of its own, so that CUDA stays untouched.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()),
    ):
        try:
            yield
        finally:
            server._stop()
