import numpy as np
import pytest
from handoff import concluded, noise, settle_until_ended

import kvferry
from kvferry import KvLayout, KvPart, KvRequest, Pages

SHAPE = (3, 2, 6, 4, 2, 8)  # layer kv page token head dim


def stored(cache, order):
    """A view with SHAPE's axes, of a copy that lies in memory in another order."""
    return np.ascontiguousarray(cache.transpose(order)).transpose(np.argsort(order))


def flat_tokens(cache):
    cache = cache.copy()
    k, v = ([layer[half].reshape(24, 2, 8) for layer in cache] for half in (0, 1))
    return cache, KvPart(k, "token head dim", v=v, page_tokens=4)


def head_major(cache):
    cache = stored(cache, (0, 2, 1, 4, 3, 5))
    return cache, KvPart([layer.transpose(1, 0, 3, 2, 4) for layer in cache], "page kv head token dim")


def padded(cache):
    cache = np.pad(cache, [(0, 0)] * 5 + [(0, 3)])[..., :8]
    return cache, KvPart(cache, "layer kv page token head dim")


@pytest.mark.parametrize("source_form", [flat_tokens, head_major, padded])
@pytest.mark.parametrize("target_form", [flat_tokens, head_major, padded])
def test_layouts_are_read_from_the_tensors(engine, other, server, source_form, target_form):
    source, source_part = source_form(noise(SHAPE, np.float16))
    target, target_part = target_form(np.zeros(SHAPE, np.float16))
    sender = kvferry.KvSender(engine, server.url, KvLayout(source_part))
    receiver = kvferry.KvReceiver(other, KvLayout(target_part))
    receiver.stage(1, KvRequest(server.url, room=7, tokens=6, pages=np.array([5, 2])))
    sender.begin(7)
    sender.send(7, Pages([1, 3], end_token=6), layers=0, last=False)
    sender.send(7, Pages([1, 3], end_token=6), layers=range(1, 3))

    landed, ended = settle_until_ended(receiver)
    ended.outcome.check()
    assert [layer for each in landed for layer in each.layers] == [0, 1, 2]
    expected = np.zeros_like(target)
    expected[:, :, 5], expected[:, :, 2, :2] = source[:, :, 1], source[:, :, 3, :2]
    assert np.array_equal(target, expected)


def test_tp_and_pp_differ_with_an_aux_row_and_a_late_grant(new_engine, server):
    source, target = noise(SHAPE), np.zeros(SHAPE, np.float32)
    aux, got_aux = noise((4, 5), np.int64), np.zeros((4, 5), np.int64)
    axes = "layer kv page token head dim"
    receiver = kvferry.KvReceiver(
        new_engine(), KvLayout(KvPart(target, axes), {"aux": KvPart(got_aux, "page dim")})
    )
    receiver.stage(1, KvRequest(server.url, 7, tokens=8))
    senders = []
    for pp_rank, layers in enumerate([range(1), range(1, 3)]):
        for tp_rank in range(2):
            cache = KvPart(source[layers.start : layers.stop, ..., tp_rank : tp_rank + 1, :], axes)
            layout = KvLayout(cache, {"aux": KvPart(aux, "page dim")}, "", 2, tp_rank, 2, pp_rank, layers, 3)
            senders.append(sender := kvferry.KvSender(new_engine(), server.url, layout))
            sender.begin(7)
            sender.send(7, Pages(range(2), extras={"aux": [3]}))
    receiver.grant(1, Pages([4], first_token=4, extras={"aux": Pages([0])}))

    settle_until_ended(receiver)[1].outcome.check()
    assert all(concluded(sender).outcome for sender in senders)
    assert np.array_equal(target[:, :, 4], source[:, :, 1]) and not target[:, :, :4].any()
    assert np.array_equal(got_aux[0], aux[3])


LAYER = np.zeros((6, 4, 2, 8), np.float32)
AXES = "page token head dim"


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (KvPart([LAYER], "page token dim"), "names 3 axes, but a tensor has 4"),
        (KvPart([LAYER], "page token heads dim"), "'heads' is not one of"),
        (KvPart([LAYER], "page page head dim"), "two axes"),
        (KvPart([LAYER], "page token dim head"), "dim axis must be contiguous"),
        (KvPart([LAYER], "kv token head dim"), "length 6, not 2"),
        (KvPart([LAYER], "layer token head dim"), "layer axis too"),
        (KvPart([], AXES), "no tensors"),
        (KvPart(LAYER, AXES), "one for each layer"),
        (KvPart([LAYER, LAYER[:3]], AXES), "differ in shape"),
        (KvPart([LAYER, LAYER.astype(np.int32)], AXES), "differ in dtype"),
        (KvPart([LAYER], AXES, v=[LAYER[:3]]), "K and V differ"),
        (KvPart([LAYER], AXES, heads=4), "holds 4 of 4 heads"),
        (KvPart([LAYER], AXES, page_tokens=2), "have 4 tokens"),
        (KvPart([LAYER], AXES, layers=[0, 1]), "names 2 layers"),
        (KvPart([LAYER, LAYER], AXES), "overlap"),
        (KvPart([LAYER[:4], LAYER[2:]], AXES), "overlap"),
    ],
)
def test_bad_layouts_are_refused(engine, other, part, words):
    with pytest.raises(kvferry.InvalidArgumentError, match=words):
        kvferry.KvReceiver(engine, KvLayout(part))
    assert other.peer(engine.address).regions() == []
