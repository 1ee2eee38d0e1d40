"""What a token takes in a process while its turn is live and read, by tracemalloc."""

import tempfile
import threading
import time
import tracemalloc
from contextlib import closing

from benchmarks.measure import table, tokens
from essessey_sync import Hub, sse

TOKENS = 50_000
SETTLE_SECONDS = 3


def bytes_per_token(store):
    words, is_measured = [word.encode() for word in tokens(TOKENS)], threading.Event()

    def produce(pub):
        for word in words:
            pub.text(word.decode())
        pub.event("written")
        is_measured.wait()

    with closing(Hub(store)) as hub:
        list(hub.start(lambda pub: pub.text("The store is open now."), owner=1).events())
        tracemalloc.start()
        with sse.body(hub.start(produce, owner=1).events()) as body:
            assert any(b"event: written" in chunk for chunk in body)
            time.sleep(SETTLE_SECONDS)
            settled = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            is_measured.set()
    return f"{settled / TOKENS:.0f}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        stores = {"SQLite": f"sqlite:///{folder}/db", "memory, with the store's copy": "memory://"}
        rows = [[name, bytes_per_token(url)] for name, url in stores.items()]
    table([f"a live turn of {TOKENS:,}, and its store", "bytes a token"], rows)
