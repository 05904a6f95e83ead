"""What callers of Mooncake rely on. `./dev compare` also runs this on the published package."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
from mooncake_target import MODULE, POOL_BYTES, Target, pattern, start_engine

OURS = MODULE == "kvferry.mooncake"


def differs(reason):
    """Marks a difference that docs/mooncake.md lists. It must be one."""
    return pytest.mark.xfail(not OURS, reason=reason, strict=True)


def needs(method):
    found = hasattr(import_module(MODULE).TransferEngine, method)
    return pytest.mark.skipif(not OURS and not found, reason=f"this Mooncake has no {method}")


class Near:
    def __init__(self):
        self.engine = start_engine()
        self.pool = pattern(1)
        self.base = self.pool.ctypes.data
        assert self.engine.register_memory(self.base, POOL_BYTES) == 0


@pytest.fixture(params=["automatic", "tcp"] if OURS else ["tcp"])
def near(request, monkeypatch):
    if request.param == "tcp":
        monkeypatch.setenv("MC_FORCE_TCP", "1")
    made = Near()
    yield made
    del made.engine  # Before its memory goes.


@pytest.fixture
def far(near):
    with Target() as target:
        yield target


def head_slices(near, far):
    """One head of 40 tokens, from token-major pages of 16 into dense ones."""
    sources = [page * 32768 + token * 2048 for page in (7, 2, 9) for token in range(16)][:40]
    destinations = [page * 4096 + token * 256 for page in (1, 30, 4) for token in range(16)][:40]
    expected = np.zeros(POOL_BYTES, np.uint8)
    for source, destination in zip(sources, destinations, strict=True):
        expected[destination : destination + 256] = near.pool[source : source + 256]
    lists = [near.base + at for at in sources], [far.base + at for at in destinations], [256] * 40
    return lists, expected


def test_the_opcodes_and_the_port(near):
    opcode = import_module(MODULE).TransferOpcode
    assert (int(opcode.Read), int(opcode.Write)) == (0, 1)
    assert 15000 <= near.engine.get_rpc_port() <= 17000


def test_a_write_and_a_read(near, far):
    assert near.engine.transfer_sync_write(far.session, near.base + 3, far.base + 5, 70001) == 0
    assert np.array_equal(far.pool()[5:70006], near.pool[3:70004])
    assert np.count_nonzero(far.pool()) == 70001
    assert near.engine.transfer_sync_read(far.session, near.base + 100000, far.base + 5, 999, "") == 0
    assert np.array_equal(near.pool[100000:100999], near.pool[3:1002])


def test_a_batch_goes_out_and_comes_back(near, far):
    lists, expected = head_slices(near, far)
    assert near.engine.batch_transfer_sync_write(far.session, *lists) == 0
    assert np.array_equal(far.pool(), expected)
    near.pool[:] = 0
    assert near.engine.batch_transfer_sync_read(far.session, *lists) == 0
    assert np.array_equal(head_slices(near, far)[1], expected)
    assert np.count_nonzero(near.pool) == 40 * 256


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        lambda numbers: list(np.array(numbers)),
        lambda numbers: np.array(numbers, np.int64),
        lambda numbers: np.repeat(np.array(numbers, np.uint64), 2)[::2],
    ],
    ids=["tuple", "numpy scalars", "array", "strided array"],
)
def test_lists_may_be_any_sequence(near, far, form):
    lists, expected = head_slices(near, far)
    assert near.engine.batch_transfer_sync_write(far.session, *map(form, lists)) == 0
    assert np.array_equal(far.pool(), expected)


@pytest.mark.parametrize("bad", [[-1], [1.5], ["1"], [[1]], [1 << 64], None])
def test_what_is_not_a_list_of_addresses_raises(near, bad):
    with pytest.raises((TypeError, OverflowError)):
        near.engine.batch_transfer_sync_write("127.0.0.1:1", bad, [1], [1])


@needs("batch_transfer_sync_write_arrays")
def test_arrays(near, far):
    lists, expected = head_slices(near, far)
    arrays = [np.array(numbers, np.uint64) for numbers in lists]
    assert near.engine.batch_transfer_sync_write_arrays(far.session, *arrays) == 0
    assert np.array_equal(far.pool(), expected)


@needs("batch_transfer_sync_write_pages")
def test_pages_times_fields(near, far):
    ours, theirs = np.array([5, 0, 3]), np.array([1, 2, 9])
    fields = np.array([[near.base + half, 4096, far.base + half, 1024, 1000] for half in (0, 1 << 19)])
    assert near.engine.batch_transfer_sync_write_pages(far.session, ours, theirs, fields, 4) == 0
    sent = near.pool.reshape(2, -1, 4096)[:, ours, :1000]
    assert np.array_equal(far.pool().reshape(2, -1, 1024)[:, theirs, :1000], sent)


@needs("batch_transfer_sync_read_pages")
def test_a_read_of_pages(near, far):
    assert near.engine.transfer_sync_write(far.session, near.base, far.base, POOL_BYTES) == 0
    near.pool[:] = 0
    ours, theirs = np.array([5, 0, 3]), np.array([1, 2, 9])
    fields = np.array([[near.base, 4096, far.base, 1024, 1000]])  # Unlike in the C ABI, this side is first.
    assert near.engine.batch_transfer_sync_read_pages(far.session, ours, theirs, fields, 0) == 0
    read = near.pool.reshape(-1, 4096)[ours, :1000]
    assert np.array_equal(read, far.pool().reshape(-1, 1024)[theirs, :1000])


def test_batches_that_are_awaited_later(near, far):
    lists, expected = head_slices(near, far)
    halves = [[numbers[part] for numbers in lists] for part in (slice(20), slice(20, None))]
    batches = [near.engine.batch_transfer_async_write(far.session, *half) for half in halves]
    assert 0 not in batches
    assert near.engine.get_batch_transfer_status(batches) == 0
    assert np.array_equal(far.pool(), expected)
    near.pool[:] = 0
    assert (
        near.engine.get_batch_transfer_status([near.engine.batch_transfer_async_read(far.session, *lists)])
        == 0
    )
    assert np.array_equal(head_slices(near, far)[1], expected)


def test_a_write_that_is_polled(near, far):
    batch = near.engine.transfer_submit_write(far.session, near.base, far.base, POOL_BYTES)
    deadline = time.monotonic() + 60
    while (status := near.engine.transfer_check_status(batch)) == 0 and time.monotonic() < deadline:
        os.sched_yield()
    assert status == 1
    assert far.pool()[0] == near.pool[0]


def test_the_codes_of_registration(near):
    engine, spare = near.engine, np.zeros(4096, np.uint8)
    base = spare.ctypes.data
    assert engine.register_memory(base, 0) == -1
    assert engine.register_memory(near.base, POOL_BYTES) == -7
    assert engine.register_memory(near.base + 5, 1) == -7
    assert engine.unregister_memory(base) == -3
    assert engine.batch_register_memory([base, near.base], [101, 8]) < 0
    assert engine.batch_register_memory([base + 101, base], [33, 101], "*") == 0  # Adjacent and unaligned.
    assert engine.batch_unregister_memory([base, base + 101]) == 0
    assert engine.batch_unregister_memory([base]) < 0


def test_memory_that_is_registered_for_each_request(near, far):
    for size in (1000, 5000, 3000):
        assert far("engine.unregister_memory(base)") == 0
        assert far(f"engine.register_memory(base, {size})") == 0
        assert near.engine.transfer_sync_write(far.session, near.base + size, far.base, size) == 0
        assert np.array_equal(far.pool()[:size], near.pool[size : 2 * size])


def test_failures_are_return_values(near, far):
    engine = near.engine
    assert engine.batch_transfer_sync_write(far.session, [near.base], [far.base, far.base], [1]) == -1
    assert engine.transfer_sync_write(far.session, near.base, far.base + POOL_BYTES - 1, 2) == -1
    assert not far.pool().any()
    assert engine.transfer_sync_write(far.session, near.base, far.base, 1) == 0


def test_a_peer_that_is_not_there(near):
    with Target() as gone:
        assert near.engine.send_probe(gone.session) == 0
    assert near.engine.send_probe(gone.session) != 0
    assert near.engine.transfer_sync_write(gone.session, near.base, gone.base, 1) == -1
    assert near.engine.batch_transfer_async_write(gone.session, [near.base], [gone.base], [1]) == 0
    assert near.engine.get_first_buffer_address(gone.session) == 0


def test_managed_buffers_and_first_addresses(near, far):
    engine = near.engine
    assert engine.get_first_buffer_address(far.session) == far.base
    assert engine.get_first_buffer_address(f"127.0.0.1:{engine.get_rpc_port()}") == near.base
    buffer = engine.allocate_managed_buffer(100)
    assert engine.write_bytes_to_buffer(buffer, b"a\0b\0c", 5) == 0
    assert engine.read_bytes_from_buffer(buffer, 5) == b"a\0b\0c"
    assert engine.transfer_sync_write(far.session, buffer, far.base, 5) == 0
    assert far.pool()[:6].tobytes() == b"a\0b\0c\0"
    assert engine.free_managed_buffer(buffer, 100) == 0


def test_ten_threads_share_an_engine(near, far):
    def write(offset):
        return near.engine.transfer_sync_write(far.session, near.base + offset, far.base + offset, 16384)

    with ThreadPoolExecutor(10) as threads:
        assert not any(threads.map(write, range(0, POOL_BYTES, 16384)))
    assert np.array_equal(far.pool(), near.pool)


def test_a_target_that_holds_the_gil_still_serves(near, far):
    print(
        "sys.setswitchinterval(1000) or all(iter(lambda: not pool[0], False))",
        file=far.process.stdin,
        flush=True,
    )
    assert near.engine.transfer_sync_write(far.session, near.base, far.base, 1) == 0
    assert far.process.stdout.readline() == "True\n"


def test_empty_batches_move_nothing(near, far):
    assert near.engine.batch_transfer_sync_write(far.session, [], [], []) == 0
    assert (
        near.engine.get_batch_transfer_status(
            [near.engine.batch_transfer_async_write(far.session, [], [], [])]
        )
        == 0
    )
    assert not far.pool().any()


def test_empty_pieces_move_nothing(near, far):
    assert near.engine.batch_transfer_sync_write(far.session, [0, near.base], [0, far.base], [0, 2]) == 0
    assert np.count_nonzero(far.pool()) == 2


@differs("over TCP, Mooncake reads any address of its own process")
def test_a_source_must_be_registered(near, far):
    spare = pattern(2, 64)
    assert near.engine.transfer_sync_write(far.session, spare.ctypes.data, far.base, 64) == -1


@differs("Mooncake writes the pieces before the bad one")
def test_a_batch_with_a_bad_piece_moves_nothing(near, far):
    assert near.engine.batch_transfer_sync_write(far.session, [near.base] * 2, [far.base, 4096], [8, 8]) == -1
    assert not far.pool().any()
