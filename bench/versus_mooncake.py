#!/usr/bin/env python3
"""Times the same Python calls on Mooncake, at its defaults and tuned, and on kvferry's drop-in.

Each contender has a source and a target process, and they take turns. `./dev compare` runs this in a
loopback-only network namespace, because Mooncake listens on every address.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

KIB, MIB = 1 << 10, 1 << 20
POOL_BYTES = 512 * MIB
TOKENS = 8192
Offsets = NDArray[np.int64]

TUNED = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": "4194304",
    "MC_TCP_LANES_PER_PEER": "16",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
}
TCP = {"MC_FORCE_TCP": "1"}
CONTENDERS = {
    "Mooncake": ("mooncake.engine", TCP),
    "Mooncake, tuned": ("mooncake.engine", TCP | TUNED),
    "kvferry, TCP": ("kvferry.mooncake", TCP),
    "kvferry, same host": ("kvferry.mooncake", {}),
}


@dataclass(frozen=True)
class Call:
    sources: Offsets
    destinations: Offsets
    lengths: Offsets


def rows(*sizes: int) -> list[Call]:
    starts = np.cumsum([0, *sizes[:-1]])
    return [Call(starts, starts, np.array(sizes))]


def pages(piece: int, page_tokens: int = 16, token_stride: int = 0) -> list[Call]:
    """A call for each layer's buffer, as far as they fit the pool. With a stride, each token is a piece."""
    count, repeats = TOKENS // page_tokens, page_tokens if token_stride else 1
    random = np.random.default_rng(piece + token_stride)
    buffer_bytes = 2 * count * repeats * (token_stride or piece)

    def side(stride: int) -> Offsets:
        chosen = random.permutation(2 * count)[:count]
        return ((chosen[:, None] * repeats + np.arange(repeats)) * stride).ravel()

    sources, destinations = side(token_stride or piece), side(piece)
    return [
        Call(start + sources, start + destinations, np.full(count * repeats, piece))
        for start in range(0, POOL_BYTES - buffer_bytes + 1, buffer_bytes)
    ]


WORKLOADS: dict[str, Callable[[], list[Call]]] = {
    "one 4 KiB write": lambda: rows(4 * KIB),
    "image, 1.75 MiB": lambda: rows(256 * 7168),
    "image shard, 2.3 MiB": lambda: rows(337 * 7168),
    "image, 18.4 MiB": lambda: rows(2691 * 7168),
    "image, 112 MiB": lambda: rows(16384 * 7168),
    "image and deepstack, 64 MiB": lambda: rows(2040 * 8192, 3 * 2040 * 8192),
    "image and deepstack, 384 MiB": lambda: rows(96 * MIB, 288 * MIB),
    "image and deepstack, 512 MiB": lambda: rows(128 * MIB, 384 * MIB),
    "8b: 32 KiB pages": lambda: pages(32 * KIB),
    "8b-packed: 64 KiB pages": lambda: pages(64 * KIB),
    "70b: 4 KiB pages": lambda: pages(4 * KIB),
    "70b-packed and -hnd: 8 KiB pages": lambda: pages(8 * KIB),
    "8b-tp1-tp8: 256 B slices": lambda: pages(256, token_stride=2048),
    "70b-tp4-tp8: 256 B slices": lambda: pages(256, token_stride=512),
    "mla: 72 KiB pages": lambda: pages(72 * KIB, page_tokens=64),
}


class Side:
    """One process. A source's every word is its own index plus one, and a target starts as zeros."""

    def __init__(self, module: str, is_source: bool) -> None:
        self.pool = np.arange(1, POOL_BYTES // 8 + 1)
        if not is_source:
            self.clear()
        self.engine = import_module(module).TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") != 0:
            raise RuntimeError(f"{module} did not start")
        self.engine.register_memory(self.pool.ctypes.data, POOL_BYTES)

    def where(self) -> tuple[str, int]:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.ctypes.data

    def prepare(self, calls: list[Call], session: str, base: int) -> None:
        self.session = session
        self.lists = [
            (
                (call.sources + self.pool.ctypes.data).tolist(),
                (call.destinations + base).tolist(),
                call.lengths.tolist(),
            )
            for call in calls
        ]
        self.turns = itertools.cycle(self.lists)

    def write(self, index: int) -> bool:
        return bool(self.engine.batch_transfer_sync_write(self.session, *self.lists[index]) == 0)

    def time_calls(self, seconds: float) -> float | None:
        """The mean time of a call, or None if one failed."""
        write, session, start = self.engine.batch_transfer_sync_write, self.session, time.perf_counter()
        for count, lists in enumerate(self.turns, 1):
            if write(session, *lists) != 0:
                break
            if (elapsed := time.perf_counter() - start) >= seconds:
                return elapsed / count
        return None

    def clear(self) -> None:
        self.pool.fill(0)

    def holds_only(self, call: Call) -> bool:
        for source, destination, words in zip(
            call.sources // 8, call.destinations // 8, call.lengths // 8, strict=True
        ):
            if not np.array_equal(
                self.pool[destination : destination + words], np.arange(source + 1, source + words + 1)
            ):
                return False
        return bool(np.count_nonzero(self.pool) == call.lengths.sum() // 8)


def serve(pipe: Connection, contender: str, is_source: bool) -> None:
    module, variables = CONTENDERS[contender]
    os.environ.update(variables, MC_LOG_LEVEL="ERROR", GLOG_minloglevel="3")
    side = Side(module, is_source)
    with contextlib.suppress(EOFError):  # The parent has finished.
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(side, method)(*arguments))


class Remote:
    def __init__(self, contender: str, is_source: bool) -> None:
        self.pipe, far = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(
            target=serve, args=(far, contender, is_source), daemon=True
        ).start()
        far.close()

    def __call__(self, method: str, *arguments: object) -> Any:  # noqa: ANN401
        self.pipe.send((method, arguments))
        return self.pipe.recv()


def measure(
    pairs: dict[str, tuple[Remote, Remote]], calls: list[Call], rounds: int, seconds: float
) -> dict[str, float]:
    """The median time of a call, for the contenders whose calls succeed."""
    times: dict[str, list[float | None]] = {}
    for name, (source, target) in pairs.items():
        source("prepare", calls, *target("where"))
        target("clear")
        if source("write", -1):  # It also warms up.
            if not target("holds_only", calls[-1]):
                sys.exit(f"{name} wrote the wrong bytes")
            times[name] = []
    for _ in range(rounds):
        for name, samples in times.items():
            samples.append(pairs[name][0]("time_calls", seconds))
    return {name: statistics.median(filter(None, samples)) for name, samples in times.items() if all(samples)}


def cells(calls: list[Call], times: dict[str, float]) -> Iterator[str]:
    size = int(calls[0].lengths.sum())
    for name in CONTENDERS:
        if name not in times:
            yield "failed"
        else:
            yield f"{times[name] * 1e6:.1f} µs" if size <= 4 * KIB else f"{size / times[name] / 1e9:.3g}"
    best = min((taken for name, taken in times.items() if name.startswith("Mooncake")), default=None)
    yield f"{best / times['kvferry, TCP']:.1f}x" if best else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.15, help="of each contender's turn")
    parser.add_argument("--only", default="", help="the workloads whose names have this in them")
    options = parser.parse_args()

    pairs = {name: (Remote(name, True), Remote(name, False)) for name in CONTENDERS}
    print("| GB/s |", " | ".join(CONTENDERS), "| TCP over the better Mooncake |")
    print("|---|" + "--:|" * (len(CONTENDERS) + 1))
    for name, make in WORKLOADS.items():
        if options.only in name:
            calls = make()
            times = measure(pairs, calls, options.rounds, options.seconds)
            if not all(contender in times for contender in CONTENDERS if contender.startswith("kvferry")):
                sys.exit(f"kvferry failed on {name}")
            print(f"| {name} |", " | ".join(cells(calls, times)), "|", flush=True)


if __name__ == "__main__":
    main()
