"""A SQL store that is full of other owners' turns, and a use of it to compare the cost of."""

from essessey_sync.stores.packing import Chunk
from essessey_sync.stores.tables import Row
from essessey_sync.stores.turns import LOST_POSITION, key_for
from tests.support.records import INSTANT, LONG, batch, end, record, start


def add_others(store, count):
    """Add ended turns, each with a chunk and a debt of `on_lost`, straight to the tables."""
    for first in range(0, count, 2000):
        turns = [record(f"other{n}", owner=str(n)) for n in range(first, min(count, first + 2000))]
        with store._step(write=True) as tables:
            for turn in turns:
                row = Row(turn.id, stream=turn.stream_key, owner=turn.owner_key, header=turn.header)
                row.ending, row.deadline, row.packed = "completed", 1e10, LOST_POSITION
                tables.add(row)
            for turn in tables.progress([turn.id for turn in turns]).values():
                tables.append(turn, Chunk(1, batch(0, 1).events, "completed"))
                tables.owe(turn, "on_lost", 0)


def use_every_call(store, name):
    owner = key_for(name)
    assert store.create(record(name, owner=name), "", LONG, LONG, owner_limit=1) is None
    assert store.claim(name, "me", LONG) == store.newest(key_for(name, "s")) == store.lookup(name)
    assert store.write([batch(0, 1, name, renew=True)], LONG) == {}
    store.request_cancel(name)
    assert store.notices().cancelled == [name]
    assert name in store.recent(60)
    assert store.sweep(LONG, reap=True) == 0
    end(store, name, 1, on_end=0)
    assert store.states([name]) == {name: "ended"}
    assert len(store.take_debts({"on_end": 10}, LONG)) == 1
    store.settle_debts({(name, "on_end"): None})
    store.compact()
    assert len(store.read({name: 0})[name]) == len(store.owned(owner)) == 1
    start(store, f"{name}2", owner=name, stream="brief")
    end(store, f"{name}2", keep=-INSTANT)
    assert not store.purge()
    assert len(store.erase(owner)) == 1
