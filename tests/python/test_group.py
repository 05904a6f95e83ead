import asyncio

import numpy as np
import pytest
from handoff import concluded, noise, on_each_rank

import kvferry
from kvferry import KvLayout, KvPart

SHAPE = (2, 6, 4, 8)


def layout_of(cache, rank):
    return KvLayout(KvPart(cache, "layer page token dim"), tp_size=2, tp_rank=rank)


@pytest.fixture
def engines(new_engine):
    return [new_engine(), new_engine()]


@pytest.fixture
def groups(engines, server):
    groups = on_each_rank(lambda rank: kvferry.Group(engines[rank], server.url, "node", size=2, rank=rank))
    yield groups
    on_each_rank(lambda rank: groups[rank].close())


def test_broadcast_goes_on_after_one_rank_gave_bad_arguments(groups):
    caches = [noise(SHAPE), np.zeros(SHAPE, np.float32)]
    for rank, group in enumerate(groups):
        group.register_cache("device", layout_of(caches[rank], rank))

    with pytest.raises(TypeError):
        groups[1].broadcast(0, "device", [], "device", [0.5])
    with pytest.raises(kvferry.InvalidArgumentError, match=r"rank 1.*destination_blocks"):
        groups[0].broadcast(0, "device", [4], "device", [0]).wait()

    async def main():
        first = groups[0].broadcast(0, "device", [4], "device", [0], layers=1)
        assert not first.wait(0.01) and first.poll() is None and first.memory_held()
        await asyncio.gather(first, groups[1].broadcast(0, "device", [4], "device", np.array([2]), layers=1))

    asyncio.run(main())
    assert np.array_equal(caches[1][1, 2], caches[0][1, 4]) and not caches[1][0].any()


def test_shards_are_reassembled(engine, engines, groups, server):
    item = noise((7, 8))
    sender = kvferry.EmbeddingSender(engine, server.url)
    sender.begin(1)
    sender.send(1, item)

    def prefill(rank):
        pool, whole = np.zeros((1, 4, 8), np.float32), np.zeros_like(item)
        receiver = kvferry.EmbeddingReceiver(engines[rank], pool, tp_size=2, tp_rank=rank)
        receiver.stage(1, [(server.url, 1, 7)])
        assert groups[rank].agree(receiver.poll()).requests == [1]
        while not (landed := groups[rank].settle(receiver).items):
            receiver.wait(0.01)
        with pytest.raises(ValueError, match="7 x 8 of float32"):
            groups[rank].reassemble(receiver, [kvferry.WholeItem(landed[0], whole[1:])])
        groups[rank].reassemble(receiver, [kvferry.WholeItem(landed[0], whole)]).wait()
        return whole

    assert all(np.array_equal(whole, item) for whole in on_each_rank(prefill))


def test_replicated_pages_cross_once(engine, engines, groups, server):
    source = noise(SHAPE)
    sender = kvferry.KvSender(engine, server.url, KvLayout(KvPart(source, "layer page token dim")))
    sender.begin(1)
    sender.send(1, range(4))

    def decode(rank):
        cache, group = np.zeros_like(source), groups[rank]
        receiver = kvferry.KvReceiver(engines[rank], layout_of(cache, rank))
        group.register_cache("device", layout_of(cache, rank))
        request = kvferry.KvRequest(server.url, 1, 16, [5, 4, 3, 2])
        receiver.stage(1, group.share_of("device", request))
        while not (ended := group.settle(receiver).ended):
            receiver.wait(0.01)
        ended[0].outcome.check()
        group.replicate("device", request).wait()
        return cache[:, [5, 4, 3, 2]]

    assert all(np.array_equal(pages, source[:, :4]) for pages in on_each_rank(decode))
    assert concluded(sender).outcome and engine.stats().bytes_written == source[:, :4].nbytes
