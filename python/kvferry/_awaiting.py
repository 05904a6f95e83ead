"""What the extension's awaitables run. Imported on first use, because asyncio is slow to import."""

import asyncio
import os
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from ._core import Completion, GroupCompletion, _Bell

T = TypeVar("T")

# Closing an object rings no descriptor, so a wait looks this often.
RECHECK_SECONDS = 0.25


async def until(attempt: Callable[[float], T], descriptor: Callable[[], int], timeout: float | None) -> T:
    """Repeats `attempt(0)` whenever the descriptor is readable, until its result is true or time is up."""
    if result := attempt(0):
        return result
    loop = asyncio.get_running_loop()
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    woken = asyncio.Event()
    own = os.dup(descriptor())  # A loop takes one reader for each descriptor, and tasks may wait together.
    try:
        loop.add_reader(own, woken.set)
        while not result and (left := deadline - time.monotonic()) > 0:
            timer = loop.call_later(min(left, RECHECK_SECONDS), woken.set)
            await woken.wait()
            timer.cancel()
            woken.clear()
            result = attempt(0)
        return result
    finally:
        loop.remove_reader(own)
        os.close(own)


class Transfers:
    """The transfers that one loop awaits. They share a descriptor, however many they are."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = weakref.ref(loop)
        self.bell = _Bell()
        self.ended: dict[int, asyncio.Event] = {}
        loop.add_reader(self.bell.fileno(), self.wake)

    def wake(self) -> None:
        for ticket in self.bell.take():
            if event := self.ended.get(ticket):
                event.set()

    async def wait(self, completion: Completion) -> None:
        ticket = self.bell.ring_after(completion)
        self.ended[ticket] = asyncio.Event()
        try:
            await self.ended[ticket].wait()
        finally:
            del self.ended[ticket]


# A loop owns its entry, through its reader.
transfers_by_loop: weakref.WeakValueDictionary[int, Transfers] = weakref.WeakValueDictionary()


async def transfer(completion: Completion) -> None:
    if completion.poll() is None:
        loop = asyncio.get_running_loop()
        transfers = transfers_by_loop.get(id(loop))
        if transfers is None or transfers.loop() is not loop:
            transfers = transfers_by_loop[id(loop)] = Transfers(loop)
        await transfers.wait(completion)
    completion.wait(0)


async def fan_out(completion: GroupCompletion) -> None:
    # NCCL has nothing to sleep on, so a worker thread waits.
    if not completion.wait(0):
        while not await asyncio.to_thread(completion.wait, RECHECK_SECONDS):
            pass
