"""The dashboard's routes, with the headers and the Host check that keep other web sites out."""

import asyncio
import contextlib
import ipaddress
import json
import math
import shlex
import socket
import time
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from learner.algorithms import MINIMISED, OBJECTIVES
from rollstream.dashboard.curves import Curves
from rollstream.dashboard.prometheus import exposition
from rollstream.dashboard.samples import Filter, Place, list_groups, one_group
from rollstream.dashboard.tracebacks import headline
from rollstream.run_status import read_folder

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class _Query(BaseModel):
    first: float = 0
    last: float = math.inf
    pause_s: float = Field(0, ge=0, le=1)


def make_app(folder: Path, host_names: Collection[str]) -> Starlette:
    """The app's `state.watched` is the time at which an open page last polled it."""
    curves, host_names = Curves(folder), [socket.gethostname(), *host_names]

    async def status(request: Request) -> Response:
        # The page waits here between two polls, since a browser slows the timers of a background tab.
        if pause_s := _Query.model_validate(request.query_params).pause_s:
            request.app.state.watched = time.monotonic()
            await asyncio.sleep(pause_s)
        return await run_in_threadpool(_status, folder)

    def charts(request: Request) -> Response:
        steps = _Query.model_validate(request.query_params)
        return _json(curves.charts(steps.first, steps.last, request.query_params.getlist("metric")))

    def groups(request: Request) -> Response:
        around = Place.model_validate(request.query_params) if "step" in request.query_params else None
        return _json(list_groups(folder, Filter.model_validate(request.query_params), around))

    def group(request: Request) -> Response:
        place = Place.model_validate(request.query_params)
        wanted = Filter.model_validate(request.query_params)
        return _json(one_group(folder, place.step, place.task_id, wanted))

    def metrics(_: Request) -> Response:
        return Response(exposition(read_folder(folder)), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if _is_ours(request.headers.get("host", ""), host_names):
            response = await answer(request)
        else:
            advice = "Use the dashboard's IP address, or run `rollstream dashboard --allow-host NAME`."
            response = PlainTextResponse(f"This host name is not allowed. {advice}\n", 403)
        response.headers.update(_HEADERS)
        return response

    app = Starlette(
        routes=[
            *(Route(f"/api/{route.__name__}", route) for route in (status, charts, groups, group)),
            Route("/metrics", metrics),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
        ],
        middleware=[
            Middleware(BaseHTTPMiddleware, dispatch=guard),
            Middleware(GZipMiddleware, compresslevel=1),
        ],
        exception_handlers={ValidationError: _refuse},
    )
    app.state.watched = -math.inf
    return app


def _status(folder: Path) -> Response:
    if status := read_folder(folder):
        status["problems"] = [each | {"headline": headline(each["error"])} for each in status["problems"]]
        status["objectives"], status["minimised"] = OBJECTIVES, MINIMISED
    command = shlex.join(["rollstream", "dashboard", str(folder)])
    return _json({"dir": str(folder), "command": command, "now": time.time(), "status": status})


def _is_ours(header: str, names: Collection[str]) -> bool:
    """Allow IP addresses and known names as Host. Another name could be a web site's DNS rebinding."""
    host = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return host.lower() in {"localhost", *map(str.lower, names)}


def _json(value: Any) -> Response:
    """JSON that a browser can parse: NaN and infinity become null, and lone surrogates are escaped."""
    text = json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))
    return Response(text, media_type="application/json")


def _refuse(_: Request, error: Exception) -> Response:
    assert isinstance(error, ValidationError)
    first = error.errors()[0]
    return PlainTextResponse(f"{first['loc'][0]}: {first['msg']}", 400)
