"""The site on sse-starlette. It stores nothing, so it cannot resume."""

import asyncio

from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.server import model

_readers = []
_tasks = set()


async def _fast(count):
    for number, token in enumerate(model.fast(count)):
        yield model.event(token, number)


async def _paced(count):
    for number in range(count):
        await asyncio.sleep(model.INTERVAL)
        yield model.event(model.stamp(), number)


async def _follow(queue):
    while (event := await queue.get()) is not None:
        yield event


async def _broadcast(count, queues):
    async for event in _paced(count):
        for queue in queues:
            queue.put_nowait(event)
    for queue in queues:
        queue.put_nowait(None)


async def view(request):
    name, count = request.path_params["name"], int(request.query_params.get("count", 0))
    if name in ("fast", "paced"):
        return EventSourceResponse((_fast if name == "fast" else _paced)(count))
    if name == "join":
        _readers.append(asyncio.Queue())
        return EventSourceResponse(_follow(_readers[-1]))
    if name == "go":
        _tasks.add(asyncio.create_task(_broadcast(count, _readers.copy())))
        _readers.clear()
    return Response(status_code=204)


app = Starlette(routes=[Route("/{name}", view)])
