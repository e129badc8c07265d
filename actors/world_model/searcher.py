"""Searches for all of a generator's episodes. Those that ask while one batch is running form the next."""

import asyncio
import random
import time
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

from common.config.needs import TreeSearch
from common.weights.format import model_file
from common.world_model import ENCODER, NETWORK
from common.world_model.encoder import Embeddings, Encoder
from common.world_model.network import Network
from common.world_model.view import View

from .imagination import Imagination
from .tree import Tree, simulate

_NOISE_CONCENTRATION = 0.3
_LEAST_RANGE = 0.01
"""As a share of the bins' scale. Smaller differences between values are taken for noise."""
_KEPT_EMBEDDINGS = 20_000


class Request(NamedTuple):
    view: View
    """Its last `valid_actions` are those of the turn to come."""
    prior: list[float]
    """The language model's, over those."""
    explore: bool
    seed: int


class Result(NamedTuple):
    visits: list[int]
    seconds: dict[str, float]
    """Its share of the batch's time."""


class Searcher:
    _encoder: Encoder | None = None
    _imagination: Imagination

    def __init__(self, search: TreeSearch, max_turns: int, folder: Path) -> None:
        assert search.world_model
        self._search, self._settings = search, search.world_model
        self._max_turns, self._folder = max_turns, folder
        self._embeddings: OrderedDict[str, NDArray[np.float32]] = OrderedDict()
        self._waiting: list[tuple[Request, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    def load(self) -> None:
        """Take the folder's version. A search that is running keeps the one that it began with."""
        self._encoder = self._encoder or Encoder.from_tensors(load_file(model_file(self._folder, ENCODER)))
        network = Network.from_tensors(load_file(model_file(self._folder, NETWORK)))
        self._imagination = Imagination(network, self._search.history)

    async def search(self, request: Request) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        while batch := [(request, future) for request, future in self._waiting if not future.done()]:
            self._waiting = []
            try:
                results = await asyncio.to_thread(self.search_all, [request for request, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():  # or else its episode was cancelled
                        future.set_result(result)

    def search_all(self, requests: Sequence[Request]) -> list[Result]:
        began, model, views = time.perf_counter(), self._imagination, [request.view for request in requests]
        embeddings = self._embed([text for view in views for text in view.texts])
        encoded, trees = time.perf_counter(), []
        for request, root in zip(requests, model.roots(views, embeddings, self._max_turns), strict=True):
            root = root._replace(prior=self._root_prior(request, root.prior))
            least_range = _LEAST_RANGE * model.network.scale
            trees.append(Tree(root, self._search.discount, least_range, random.Random(request.seed)))
        simulate(trees, model, self._search.simulations)
        spent = {"encoder": encoded - began, "search": time.perf_counter() - encoded}
        return [Result(tree.visits, {part: s / len(trees) for part, s in spent.items()}) for tree in trees]

    def _root_prior(self, request: Request, policy: list[float]) -> list[float]:
        weight, noise = self._settings.prior_weight, self._settings.noise * request.explore
        prior = weight * np.array(request.prior) + (1 - weight) * np.array(policy)
        drawn = np.random.default_rng(request.seed).dirichlet([_NOISE_CONCENTRATION] * len(policy))
        return list(map(float, (1 - noise) * prior + noise * drawn))

    def _embed(self, texts: list[str]) -> Embeddings:
        assert self._encoder
        kept = self._embeddings
        kept.update(self._encoder.embed(text for text in texts if text not in kept))
        for text in texts:
            kept.move_to_end(text)
        found = {text: kept[text] for text in texts}
        while len(kept) > _KEPT_EMBEDDINGS:
            kept.popitem(last=False)
        return found
