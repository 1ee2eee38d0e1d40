"""An append-only list that compresses its older items.

A token takes hundreds of bytes as objects, and about ten once it is packed with its neighbours.
The newest items stay as they are, since those are the ones that get read.
"""

import time
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar, overload

import msgspec

from essessey_sync.core.process import PerProcess
from essessey_sync.core.threads import Service

T = TypeVar("T")

PAGE_ITEMS = 64
_FRESH_SECONDS = 0.5  # How long a full page stays unpacked. By then the store has it too.
_LEAST_PAUSE_SECONDS = 0.1
_WORK_SECONDS = 0.003  # Then it rests, or many full pages at once would hold up live tokens.
_REST_SECONDS = 0.010
_MAX_PAGE_BYTES = 1024 * 1024  # A larger page is no run of tokens, and is left as it is.

_encode = msgspec.msgpack.Encoder().encode


def compress(plain: bytes) -> bytes:
    """zlib's usual tables take longer to clear than a page takes to compress."""
    packer = zlib.compressobj(level=1, wbits=13, memLevel=6)
    return packer.compress(plain) + packer.flush()


class _Page(bytes):
    """Stands in the place of each of the items that it holds."""

    __slots__ = ()


class PackedList(Sequence[T]):
    """One thread at a time may add to it. Any may read it, with no lock."""

    __slots__ = ("__weakref__", "_items", "_kind", "_opened", "_page_ends", "length")

    def __init__(self, kind: type[T]) -> None:
        self.length = 0  # What `len()` gives, without the cost of a call.
        self._kind = kind
        self._items: list[Any] = []
        self._page_ends = PAGE_ITEMS
        self._opened: tuple[_Page | None, list[T]] = None, []  # For those who read one at a time.

    def append(self, item: T) -> None:
        self._items.append(item)
        self.length += 1
        if self.length >= self._page_ends:
            self._pack_later()

    def extend(self, items: Sequence[T]) -> None:
        self._items += items
        self.length = len(self._items)
        if self.length >= self._page_ends:
            self._pack_later()

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[T]:
        return iter(self.copy())

    @overload
    def __getitem__(self, at: int) -> T: ...

    @overload
    def __getitem__(self, at: slice) -> list[T]: ...

    def __getitem__(self, at: int | slice) -> T | list[T]:
        if type(at) is int and type(item := self._items[at]) is not _Page:
            return item  # type: ignore[no-any-return]
        places = range(self.length)[at]
        if isinstance(places, int):
            return self.between(places, places + 1)[0]
        return self.between(places.start, places.stop) if places.step == 1 else self.copy()[at]

    def copy(self) -> list[T]:
        return self.between(0, self.length)

    def between(self, start: int, stop: int) -> list[T]:
        """Return `self[start:stop]`, where neither is negative and `stop` is at most the length."""
        found = self._items[start:stop]
        if len(found) == 1 and type(found[0]) is not _Page:
            return found
        at = 0
        while at < len(found):
            skipped = (start + at) % PAGE_ITEMS
            end = min(at + PAGE_ITEMS - skipped, len(found))
            if type(page := found[at]) is _Page:
                found[at:end] = self._unpack(page, skipped, skipped + end - at)
            at = end
        return found

    def walk(self, start: int, stop: int) -> Iterator[T]:
        """Like `between`, but a page is unpacked only when it is reached."""
        edges = range(start - start % PAGE_ITEMS + PAGE_ITEMS, stop, PAGE_ITEMS)
        return chain.from_iterable(map(self.between, chain([start], edges), chain(edges, [stop])))

    def pack(self, start: int, stop: int) -> None:
        """Compress the pages between these places, which are multiples of `PAGE_ITEMS`."""
        for at in range(start, stop, PAGE_ITEMS):
            page = slice(at, at + PAGE_ITEMS)
            with suppress(TypeError, ValueError):  # What MessagePack cannot hold stays as it is.
                if len(plain := _encode(self._items[page])) <= _MAX_PAGE_BYTES:
                    self._items[page] = [_Page(compress(plain))] * PAGE_ITEMS
        self._opened = None, []

    def _unpack(self, page: _Page, start: int, stop: int) -> list[T]:
        opened, items = self._opened
        if opened is not page:
            items = msgspec.msgpack.decode(zlib.decompress(page), type=list[self._kind])  # type: ignore[name-defined]
        self._opened = (page, items) if stop < PAGE_ITEMS else (None, [])
        return items[start:stop]

    def _pack_later(self) -> None:
        start, stop = self._page_ends - PAGE_ITEMS, self.length - self.length % PAGE_ITEMS
        self._page_ends = stop + PAGE_ITEMS
        _packer.get().add(self, start, stop)


class _Packer:
    """A full page starts its thread, which ends when none waits. A forked child has its own."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[float, weakref.ref[PackedList[Any]], int, int]] = deque()
        self._service = Service("packer", self._step, lambda: bool(self._waiting))

    def add(self, items: PackedList[Any], start: int, stop: int) -> None:
        self._waiting.append((time.monotonic() + _FRESH_SECONDS, weakref.ref(items), start, stop))
        with suppress(RuntimeError):  # There is no thread to be had. The next page tries again.
            self._service.ensure_running()

    def _step(self) -> float:
        rest_at = time.monotonic() + _WORK_SECONDS
        while self._waiting:
            now = time.monotonic()
            if (wait := self._waiting[0][0] - now) > 0:
                return max(wait, _LEAST_PAUSE_SECONDS)
            if now > rest_at:
                return _REST_SECONDS
            _, reference, start, stop = self._waiting.popleft()
            if (items := reference()) is not None:
                items.pack(start, stop)
        return 0


_packer = PerProcess(_Packer)
