import asyncio
import pickle
import weakref

import numpy as np
import pytest
from handoff import PATIENCE, noise

import kvferry


@pytest.fixture
def pair(engine, other):
    """A peer, a local region of noise, the remote region's name, and its zeroed array."""
    target = other.allocate((8, 16), np.int32, "pool").tensor
    peer = engine.peer(other.address)
    return peer, engine.register(noise((8, 16), np.int32)), peer.region("pool"), target


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_write_and_read(new_engine, transport):
    here, there = new_engine(transport=transport), new_engine(transport=transport)
    source, target, back = noise(1000), np.zeros(1000, np.float32), np.zeros(1000, np.float32)
    there.register(target, "weights")
    peer = here.peer(there.address)
    remote = pickle.loads(pickle.dumps(peer.region("weights")))

    peer.write(kvferry.Batch().add(here.register(source), remote), notification="step é")
    assert there.notifications(PATIENCE) == [(here.address, "step é")]
    peer.read(kvferry.Batch().add(here.register(back), remote))
    assert np.array_equal(target, source) and np.array_equal(back, source)
    assert peer.transport() == here.links()[0].transport == transport
    assert here.stats()[:2] == (4000, 4000)


@pytest.mark.parametrize(
    "form", [list, tuple, iter, np.array, lambda v: np.array(v, np.uint16), lambda v: np.repeat(v, 2)[::2]]
)
def test_lists_may_be_any_integers(pair, form):
    peer, local, remote, target = pair
    field = kvferry.PageField(local, remote, 4, 64, 64, 0, 4, outer=kvferry.Repeat(2, 8, 16))
    batch = kvferry.Batch().add_pages(form([0, 1]), form([5, 3]), [field])
    peer.write(batch.add_spans(local, remote, form([128]), form([0]), form([8])))
    expected = np.zeros_like(target)
    expected[[5, 3], 1], expected[[5, 3], 5] = local.tensor[:2, 0], local.tensor[:2, 2]
    expected[0, :2] = local.tensor[2, :2]
    assert np.array_equal(target, expected)


@pytest.mark.parametrize(
    ("pages", "error"),
    [
        ([-1], ValueError),
        ([2**32], ValueError),
        (np.array([-1]), ValueError),
        ([0, 1], ValueError),
        ([1.0], TypeError),
        ([None], TypeError),
        (np.array([1.0]), TypeError),
        (np.array([True]), TypeError),
        (np.array([[1]]), TypeError),
        (1, TypeError),
    ],
)
def test_bad_page_lists_are_refused(pair, pages, error):
    _, local, remote, _ = pair
    with pytest.raises(error, match=r"pages|page lists"):
        kvferry.Batch().add_pages(pages, [0], [(local, remote, 4, 64, 64)])


def test_failures_are_typed(pair, new_engine, other):
    peer, local, remote, target = pair
    too_far = kvferry.Batch().add(local, remote, remote_offset=1)
    with pytest.raises(kvferry.OutOfBoundsError):
        peer.write(too_far)
    completion = peer.start_write(too_far)
    with pytest.raises(kvferry.Error) as raised:
        completion.wait()
    assert raised.value.status is completion.poll().status is kvferry.Status.out_of_bounds
    assert not completion.poll() and not target.any()
    with pytest.raises(kvferry.UnauthorizedError):
        new_engine(secret="another secret entirely").peer(other.address).regions()
    other.close()
    with pytest.raises(ConnectionError):
        peer.regions()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda e: e.register(np.zeros((4, 4)).T), ValueError, "contiguous"),
        (lambda e: e.register(np.zeros(4)[::-1]), ValueError, "negative stride"),
        (lambda e: e.register(np.zeros(0)), ValueError, "empty"),
        (lambda e: e.register(b"constant"), TypeError, "writable"),
        (lambda e: e.register([1, 2]), TypeError, "not list"),
        (lambda e: e.allocate(4, "bf17"), ValueError, "unknown dtype 'bf17'"),
        (lambda e: e.allocate(4, object), ValueError, "plain numbers"),
        (lambda e: e.allocate((2**40, 2**40)), kvferry.TooLargeError, "2\\*\\*64"),
        (lambda e: e.notifications(-1), ValueError, "seconds"),
        (lambda e: kvferry.Engine(transport="pigeon"), ValueError, "pigeon"),
        (lambda e: kvferry.Engine(deadlines=kvferry.Deadlines(peer="1")), TypeError, "Deadlines.peer"),
        (lambda e: kvferry.Engine(verbs=kvferry.VerbsConfig("mlx5_0")), TypeError, "list of names"),
    ],
)
def test_bad_input_is_named(engine, call, error, words):
    with pytest.raises(error, match=words):
        call(engine)


@pytest.mark.parametrize("closed", ["region", "engine"])
def test_a_tensor_lives_while_it_is_registered(engine, closed):
    tensor = np.zeros(16)
    alive = weakref.ref(tensor)
    if closed == "engine":
        engine.register(tensor)
    owner = engine if closed == "engine" else engine.register(tensor)
    del tensor
    assert alive() is not None
    owner.close()
    assert alive() is None


def test_allocated_memory_outlives_its_region(engine, other):
    with engine.allocate((2, 3), "fp32", "scratch") as region:
        array = np.asarray(region.tensor)
        assert (array.shape, array.dtype, region.size) == ((2, 3), np.float32, 24)
    assert other.peer(engine.address).regions() == []
    engine.close()
    array += 1
    assert array.sum() == 6
    with pytest.raises(kvferry.CancelledError, match="region was closed"):
        _ = region.tensor


def test_awaiting_more_transfers_than_a_process_has_descriptors(pair, other):
    peer, local, remote, target = pair
    batch = kvferry.Batch().add(local, remote)

    async def main():
        notified = asyncio.create_task(other.notifications_async())
        assert await other.notifications_async(0.01) == []
        await asyncio.gather(*(peer.start_write(batch) for _ in range(2000)))
        await peer.start_write(batch, notification="done")
        assert (await notified)[0].text == "done"
        with pytest.raises(kvferry.OutOfBoundsError):
            await peer.start_read(kvferry.Batch().add(local, remote, remote_offset=1))

    for _ in range(2):
        asyncio.run(main())
    assert np.array_equal(target, local.tensor)
