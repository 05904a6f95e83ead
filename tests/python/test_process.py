"""Ctrl-C, threads, forks and the interpreter's exit."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from handoff import PATIENCE, on_each_rank, python, run_python

import kvferry


def under_signals(call, handle):
    """Runs `call` under a stream of signals. `handle` runs once, and only from within that very call."""
    calls = [call]

    def handler(number, frame):
        if frame.f_code is call.__code__ and calls:
            calls.pop()
            handle()

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        return call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupt(call):
    with pytest.raises(KeyboardInterrupt):
        under_signals(call, lambda: signal.default_int_handler(signal.SIGINT, None))


@pytest.fixture
def patient(new_engine):
    return new_engine(deadlines=kvferry.Deadlines(*[600] * 5))


@pytest.fixture
def stopped_peer(patient):
    """A connected peer whose process has been stopped, and a batch for it."""
    source = """
        import kvferry, sys
        engine = kvferry.Engine()
        engine.allocate(4096, name="pool")
        print(engine.address, flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(python(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            peer = patient.peer(child.stdout.readline().strip())
            batch = kvferry.Batch().add(patient.register(np.zeros(4096, np.uint8)), peer.region("pool"))
            child.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED)
            yield peer, batch
        finally:
            child.kill()


def test_ctrl_c_ends_a_blocking_transfer_but_only_the_wait_of_a_started_one(stopped_peer):
    peer, batch = stopped_peer
    started = peer.start_read(batch)
    assert not started.wait(0.01)
    interrupt(lambda: started.wait())
    interrupt(lambda: peer.regions())
    assert started.poll() is None
    interrupt(lambda: peer.read(batch))
    with pytest.raises(kvferry.CancelledError, match="interrupted"):  # It shared the link.
        started.wait()


def test_ctrl_c_ends_waits_and_leaves_their_rooms(patient, server):
    sender = kvferry.EmbeddingSender(patient, server.url)
    receiver = kvferry.EmbeddingReceiver(patient, np.zeros((1, 1, 1), np.int8))
    sender.begin(1)
    interrupt(lambda: sender.wait())
    interrupt(lambda: receiver.wait())
    interrupt(lambda: patient.notifications(None))
    assert sender.open_rooms() == {1: "other_side"}


def test_ctrl_c_ends_a_group_on_all_ranks(new_engine, server):
    interrupt(lambda: kvferry.Group(new_engine(), server.url, "alone", size=2, rank=0))
    groups = on_each_rank(lambda rank: kvferry.Group(new_engine(), server.url, "node", size=2, rank=rank))
    nothing = kvferry.Poll([], [], [])
    interrupt(lambda: groups[0].agree(nothing))
    with pytest.raises(kvferry.CancelledError, match=r"rank 0.*interrupted"):
        for _ in range(2):  # The first may still meet what rank 0 had said.
            groups[1].agree(nothing)


@pytest.mark.parametrize("closed", ["sender", "engine"])
def test_a_signal_handler_may_close_what_is_waited_on(engine, server, closed):
    sender = kvferry.EmbeddingSender(engine, server.url)
    with pytest.raises(kvferry.CancelledError, match=f"the {closed} was closed"):
        under_signals(lambda: sender.wait(), (sender if closed == "sender" else engine).close)


def test_a_blocked_call_leaves_the_gil_to_a_thread_that_closes_its_engine(patient):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as thread:
        silent.settimeout(PATIENCE)
        asking = thread.submit(patient.peer(f"127.0.0.1:{silent.getsockname()[1]}").regions)
        with silent.accept()[0]:
            closers = [threading.Thread(target=patient.close) for _ in range(2)]
            for closer in closers:
                closer.start()
            assert isinstance(asking.exception(PATIENCE), kvferry.CancelledError)
            for closer in closers:
                closer.join()


OPEN_THINGS = """
    import os, sys, threading, kvferry
    server = kvferry.BootstrapServer("127.0.0.1:0")
    engine, other = kvferry.Engine(), kvferry.Engine()
    region, pool = engine.allocate(64), other.allocate((2, 8, 8), name="pool")
    peer = engine.peer(other.address)
    batch = kvferry.Batch().add(region, peer.region("pool"))
    sender = kvferry.EmbeddingSender(engine, server.url)
    sender.begin(1)
    sender.send(1, memoryview(bytes(64)).cast("B", (8, 8)))
    receiver = kvferry.EmbeddingReceiver(other, pool.tensor)
    receiver.stage(2, [(server.url, 2, 8)])
    group = kvferry.Group(engine, server.url, "node", size=1, rank=0)
"""


def test_exit_with_everything_open():
    assert run_python(OPEN_THINGS + "    print('end')") == "end\n"


def test_exit_with_daemon_threads_in_calls():
    source = """
    def repeat(call, going):
        while True:
            call()
            going.set()
    for call in (lambda: peer.write(batch), lambda: sender.wait(0.001), lambda: engine.allocate(64).close()):
        threading.Thread(target=repeat, args=(call, going := threading.Event()), daemon=True).start()
        going.wait()
    threading.Thread(target=receiver.wait, daemon=True).start()
    print("end")
    """
    assert run_python(OPEN_THINGS + source) == "end\n"


def test_exit_does_not_wait_for_a_rank_that_never_calls():
    source = """
    ranks = {}
    def form(rank):
        ranks[rank] = kvferry.Group(kvferry.Engine(), server.url, "two", size=2, rank=rank, timeout=600)
    (second := threading.Thread(target=form, args=(1,))).start()
    form(0)
    second.join()
    cache = kvferry.KvPart([memoryview(bytearray(64)).cast("B", (8, 8))], "page dim")
    ranks[0].register_cache("cache", kvferry.KvLayout(cache))
    print(ranks[0].broadcast(0, "cache", [0], "cache", [0]).poll())
    """
    assert run_python(OPEN_THINGS + source) == "None\n"


def test_a_forked_child_is_refused_and_leaves_its_parent_whole():
    source = """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    started = peer.start_write(batch)
    if (child := os.fork()) == 0:
        for call in (engine.stats, peer.regions, sender.wait, sender.concluded, receiver.poll, started.wait):
            try:
                call()
            except kvferry.InvalidArgumentError as error:
                print("forked" in str(error))
        for each in (region, group, sender, engine):
            each.close()
        with kvferry.Engine() as own:
            print(own.peer(own.address).regions())
        sys.exit(3)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    peer.write(batch)
    receiver.stage(1, [(server.url, 1, 8)])
    sender.wait()
    print(status, sender.concluded()[0].outcome)
    """
    assert run_python(OPEN_THINGS + source) == "True\n" * 6 + "[]\n3 landed\n"
