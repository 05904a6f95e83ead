import asyncio
import pickle
import weakref

import numpy as np
import pytest
from handoff import PATIENCE, concluded, noise, settle_until_ended

import kvferry


@pytest.fixture
def sender(engine, server):
    with kvferry.EmbeddingSender(engine, server.url) as sender:
        yield sender


@pytest.mark.parametrize("rows", [7, 1])
def test_ranks_agree_and_get_their_shards(new_engine, server, sender, rows):
    item, deepstack = noise((rows, 8)), noise((rows, 24), seed=1)
    receivers = [
        kvferry.EmbeddingReceiver(
            new_engine(),
            np.zeros((2, 4, 8), np.float32),
            deepstack_pool=np.zeros((2, 4, 24), np.float32),
            tp_size=2,
            tp_rank=rank,
        )
        for rank in range(2)
    ]
    for receiver in receivers:
        receiver.stage(5, [kvferry.EmbeddingItem(server.url, room=9, rows=rows, position=3)])
    assert sender.begin(9) and not sender.begin(9)
    sender.send(9, item, deepstack=deepstack)
    assert concluded(sender) == (9, (kvferry.Status.landed, ""), "shm")

    with pytest.raises(ValueError, match="reduced by MIN"):
        receivers[0].settle()
    agreed = kvferry.agree(pickle.loads(pickle.dumps(receiver.poll())) for receiver in receivers)
    for rank, receiver in enumerate(receivers):
        (landed,), ended = receiver.settle(agreed)
        shard = kvferry.shard_of(rows, 2, rank)
        assert (landed.request, landed.position, landed.row_start) == (5, 3, shard.start)
        assert ended == [(5, (kvferry.Status.landed, ""))]
        assert np.array_equal(receiver.rows(landed), item[shard])
        assert np.array_equal(receiver.deepstack(landed), deepstack[shard])
        assert len(receiver.awaiting_release()) == min(len(shard), 1)
        receiver.release(landed)
        assert receiver.slots().free == 2


def test_a_poll_is_reduced_in_place(other, server):
    receiver = kvferry.EmbeddingReceiver(other, np.zeros((1, 1, 1), np.int8))
    assert np.from_dlpack(receiver.poll()).shape == (2, 0)
    receiver.stage(4, [(server.url, 1, 1)])
    poll = receiver.poll()
    np.from_dlpack(poll)[0] = 0
    assert repr(poll) == "Poll([4], [0], [0])"
    assert receiver.settle(poll).ended[0].outcome.status == "failed"


@pytest.mark.parametrize(
    ("name", "bits"), [("bf16", np.uint16), ("FP8_E4M3", np.uint8), ("fp8_e5m2", np.uint8)]
)
def test_dtypes_that_numpy_lacks(other, server, sender, name, bits):
    pool = other.allocate((1, 3, 8), name).tensor  # Its DLPack dtype must be the sender's name.
    receiver = kvferry.EmbeddingReceiver(other, pool)
    receiver.stage(1, [(server.url, 1, 3)])
    item, got = noise((3, 8), bits), np.zeros((3, 8), bits)
    sender.begin(1)
    sender.send(1, item, dtype=name)
    settle_until_ended(receiver)[1].outcome.check()
    kvferry.copy_memory(got, pool)
    assert np.array_equal(got, item)


def test_a_mismatch_reaches_both_sides(other, server, sender):
    receiver = kvferry.EmbeddingReceiver(other, np.zeros((1, 3, 8), np.float16))
    receiver.stage(1, [(server.url, 1, 3)])
    sender.begin(1)
    sender.send(1, noise((3, 8)))
    for outcome in (concluded(sender).outcome, settle_until_ended(receiver)[1].outcome):
        with pytest.raises(kvferry.MismatchError, match="dtype"):
            outcome.check()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"rows": noise(3)}, "2 axes"),
        ({"rows": noise((3, 8))[:, :4]}, "contiguous"),
        ({"rows": noise((3, 8), np.uint16)}, "dtype="),
        ({"rows": noise((3, 8)), "dtype": "bf16"}, "cannot be bfloat16"),
        ({"rows": noise((3, 8)), "deepstack": noise((2, 8))}, "2 deepstack rows"),
        ({"rows": noise((3, 8)), "deepstack": noise((3, 9))}, "multiple of hidden"),
        ({"rows": noise((3, 8)), "deepstack": noise((3, 8), np.int32)}, "must be float32"),
    ],
)
def test_bad_rows_are_refused(sender, arguments, words):
    sender.begin(1)
    with pytest.raises(kvferry.InvalidArgumentError, match=words):
        sender.send(1, **arguments)
    assert sender.open_rooms() == {1: "other_side"}


def test_a_tensor_lives_while_it_is_in_flight(engine, other, server, sender):
    item, ready = np.zeros((3, 8), np.float32), kvferry.Ready()
    alive = weakref.ref(item)
    sender.begin(1)
    sender.send(1, item, ready=ready)
    del item
    receiver = kvferry.EmbeddingReceiver(other, np.zeros((1, 3, 8), np.float32))
    receiver.stage(1, [(server.url, 1, 3)])
    alive()[:] = 7
    ready.set()
    (landed,), _ = settle_until_ended(receiver)
    assert (receiver.rows(landed) == 7).all()
    assert concluded(sender).outcome and alive() is None

    sender.send(1, noise((3, 8)))  # The room has ended, so nothing will report it again.
    assert other.peer(engine.address).regions() == []


def test_rows_in_a_region_are_not_registered_again(engine, other, server, sender):
    region = engine.allocate((10, 8), np.float32)
    region.tensor[:] = noise((10, 8))
    sender.begin(1)
    sender.send(1, region.tensor[4:7])
    assert len(other.peer(engine.address).regions()) == 1
    pools = other.allocate((2, 1, 3, 8), np.float32).tensor
    receiver = kvferry.EmbeddingReceiver(other, pools[1])
    receiver.stage(1, [(server.url, 1, 3)])
    settle_until_ended(receiver)
    assert np.array_equal(pools[1, 0], region.tensor[4:7]) and not pools[0].any()


def test_closing_ends_rooms_and_lets_go(other, server, sender):
    item, pool = noise((3, 8)), np.zeros((1, 3, 8), np.float32)
    alive = [weakref.ref(item), weakref.ref(pool)]
    sender.begin(1)
    sender.send(1, item)
    with kvferry.EmbeddingReceiver(other, pool) as receiver:
        receiver.stage(2, [(server.url, 2, 3)])
    sender.close()
    del item, pool
    assert [each() for each in alive] == [None, None]
    assert sender.concluded()[0].outcome.status == "cancelled"
    with pytest.raises(kvferry.CancelledError, match="receiver was closed"):
        receiver.poll()


def test_awaiting(other, server, sender):
    receiver = kvferry.EmbeddingReceiver(other, np.zeros((1, 3, 8), np.float32))

    async def main():
        assert not await sender.wait_async(0.01)
        waits = asyncio.gather(sender.wait_async(), sender.wait_async(), receiver.wait_async(PATIENCE))
        await asyncio.sleep(0)
        receiver.stage(1, [(server.url, 1, 3)])
        sender.begin(1)
        sender.send(1, noise((3, 8)))
        assert await waits == [True] * 3

        sender.concluded()
        waiting = asyncio.create_task(sender.wait_async())
        await asyncio.sleep(0)
        sender.close()
        with pytest.raises(kvferry.CancelledError):
            await waiting

    asyncio.run(main())
