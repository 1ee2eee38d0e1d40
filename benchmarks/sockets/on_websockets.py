"""The same shared turn on `websockets` and uvloop, with its fastest call and no compression."""

import asyncio
import sys
from urllib.parse import parse_qs, urlsplit

import uvloop
from websockets.asyncio.server import broadcast, serve

from benchmarks.server import model
from benchmarks.sockets.bare import envelope

readers = set()
turns = set()


async def follow(connection):
    readers.add(connection)
    try:
        await connection.wait_closed()
    finally:
        readers.remove(connection)


async def turn(count):
    for number in range(count):
        await asyncio.sleep(model.INTERVAL)
        broadcast(readers, envelope(model.stamp(), number))
    await asyncio.sleep(model.INTERVAL)
    await asyncio.gather(*(reader.close() for reader in readers))


def answer_plain_requests(connection, request):
    url = urlsplit(request.path)
    if url.path == "/go":
        turns.add(asyncio.create_task(turn(int(parse_qs(url.query)["count"][0]))))
    return None if url.path.startswith("/ws/") else connection.respond(200, "")


async def main(port):
    options = {"process_request": answer_plain_requests, "compression": None}
    async with serve(follow, "127.0.0.1", port, **options) as server:
        await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
