#!/usr/bin/env python3
"""What Python adds to a call. It times each call here and in calls.cpp, by turns, and prints the medians."""

import argparse
import importlib.util
import itertools
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import kvferry

CALLS = 500
ROUNDS = 41


class Bench:
    """Each case gives the nanoseconds of one turn of its loop."""

    def __init__(self) -> None:
        self.server = kvferry.BootstrapServer("127.0.0.1:0", embedded=True)
        self.engine = kvferry.Engine()
        self.source = self.engine.allocate((8, 512), np.uint8)
        self.pool = self.engine.allocate((8, 1, 512), np.uint8, "pool")
        self.peer = self.engine.peer(self.engine.address)
        self.rooms = itertools.count(CALLS)

    def write(self) -> float:
        peer, batch = self.peer, kvferry.Batch().add(self.source, self.peer.region("pool"))
        start = time.perf_counter_ns()
        for _ in range(CALLS):
            peer.write(batch)
        return since(start)

    def send_rows(self, rows: kvferry.Tensor) -> float:
        return time_sends(kvferry.EmbeddingSender(self.engine, self.server.url), rows)

    def send_pages(self, pages: kvferry.Integers) -> float:
        layout = kvferry.KvLayout(kvferry.KvPart([self.source.tensor.reshape(64, 64)], "page dim"))
        return time_sends(kvferry.KvSender(self.engine, self.server.url, layout), pages)

    def poll_and_settle(self) -> float:
        with kvferry.EmbeddingReceiver(self.engine, self.pool.tensor) as receiver:
            for request in range(8):
                receiver.stage(request, [(self.server.url, next(self.rooms), 1)])
            start = time.perf_counter_ns()
            for _ in range(CALLS):
                receiver.settle(receiver.poll())
            return since(start)

    def add_spans(self, numbers: kvferry.Integers) -> float:
        source, remote = self.source, self.peer.region("pool")
        start = time.perf_counter_ns()
        for _ in range(CALLS):
            kvferry.Batch().add_spans(source, remote, numbers, numbers, numbers)
        return since(start)


def since(start: int) -> float:
    return (time.perf_counter_ns() - start) / CALLS


def time_sends(sender: kvferry.EmbeddingSender | kvferry.KvSender, data: kvferry.Tensor) -> float:
    with sender:
        for room in range(CALLS):
            sender.begin(room)
        start = time.perf_counter_ns()
        for room in range(CALLS):
            sender.send(room, data)
        return since(start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build/bin/kvferry_calls")
    program = parser.parse_args().program
    if not program.is_file():
        parser.error(f"there is no {program}; build the target kvferry_calls")

    bench = Bench()
    rows = bench.source.tensor
    cases: list[tuple[str, str, Callable[[], float]]] = [
        ("write", "4 KiB", bench.write),
        ("poll_and_settle", "8 requests, two calls", bench.poll_and_settle),
        ("send_rows", "NumPy", lambda: bench.send_rows(rows)),
        ("send_pages", "list of 16", lambda: bench.send_pages(list(range(16)))),
        ("send_pages", "NumPy, 16", lambda: bench.send_pages(np.arange(16))),
        ("add_spans", "lists of 1,000", lambda: bench.add_spans([1000] * 1000)),
        ("add_spans", "NumPy, 1,000", lambda: bench.add_spans(np.full(1000, 1000))),
    ]
    if importlib.util.find_spec("torch"):
        import torch

        cases.append(("send_rows", "torch", lambda: bench.send_rows(torch.from_numpy(rows))))
        cases.append(("send_pages", "torch, 16", lambda: bench.send_pages(torch.arange(16))))

    print(f"{'ns for each call':42}{'C++':>8}{'Python':>8}{'added':>8}")
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as native:
        assert native.stdin and native.stdout
        for name, detail, case in cases:
            pairs = []
            for _ in range(ROUNDS):
                print(name, file=native.stdin, flush=True)
                pairs.append((float(native.stdout.readline()), case()))
            cpp, python = (statistics.median(times) for times in zip(*pairs, strict=True))
            print(f"{f'{name}, {detail}':42}{cpp:8.0f}{python:8.0f}{python - cpp:8.0f}")


if __name__ == "__main__":
    main()
