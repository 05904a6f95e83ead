"""`./dev examples` runs these, with the torch that it installs."""

import pytest
from handoff import settle_until_ended

import kvferry

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_rows_keep_their_dtype(engine, other, server, dtype):
    item = torch.nn.Parameter(torch.randn(3, 8).to(dtype))
    pool = other.allocate((2, 4, 8), dtype).tensor
    receiver = kvferry.EmbeddingReceiver(other, pool)
    receiver.stage(1, [(server.url, 1, 3)])
    sender = kvferry.EmbeddingSender(engine, server.url)
    sender.begin(1)
    sender.send(1, item)
    (landed,), _ = settle_until_ended(receiver)
    rows = receiver.rows(landed)
    assert (rows.dtype, rows.data_ptr()) == (dtype, pool[landed.slot].data_ptr())
    assert torch.equal(rows.float(), item.float())


def test_strided_caches_and_page_lists(engine, other, server):
    source = torch.randn(2, 2, 6, 4, 3, 8, dtype=torch.bfloat16)
    target = torch.zeros(2, 6, 2, 3, 4, 8, dtype=torch.bfloat16).permute(0, 2, 1, 4, 3, 5)
    layouts = [
        kvferry.KvLayout(kvferry.KvPart(list(each), "kv page token head dim")) for each in (source, target)
    ]
    sender = kvferry.KvSender(engine, server.url, layouts[0])
    receiver = kvferry.KvReceiver(other, layouts[1])
    receiver.stage(1, kvferry.KvRequest(server.url, 1, 8, torch.tensor([5, 0], dtype=torch.int32)))
    assert torch.from_dlpack(receiver.poll()).tolist() == [[1], [0]]
    sender.begin(1)
    sender.send(1, torch.arange(4)[1::2])
    settle_until_ended(receiver)[1].outcome.check()
    assert torch.equal(target[:, :, [5, 0]], source[:, :, [1, 3]])
