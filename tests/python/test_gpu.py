"""ctest runs these on the doubles of the CUDA driver and NCCL. They need no torch."""

import ctypes
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from handoff import concluded, noise, on_each_rank, run_python, settle_until_ended
from mooncake_target import start_engine

import kvferry

try:
    GPUS = kvferry.gpu_count()
except kvferry.UnavailableError as error:
    pytest.skip(str(error), allow_module_level=True)

needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="two ranks need two GPUs")


def on_gpu(array, device=0):
    tensor = kvferry.allocate_gpu_memory(array.shape, array.dtype.name, device=device)
    kvferry.copy_memory(tensor, array)
    return tensor


def on_host(tensor, like):
    array = np.empty_like(like)
    kvferry.copy_memory(array, tensor)
    return array


@pytest.fixture
def stream_and_event():
    """The handles of a stream, and of an event that was recorded in it."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, version, *arguments):
        function = ctypes.c_void_p()
        assert (
            cuda.cuGetProcAddress_v2(name.encode(), ctypes.byref(function), version, ctypes.c_uint64(0), None)
            == 0
        )
        assert ctypes.CFUNCTYPE(ctypes.c_int)(function.value)(*arguments) == 0

    context, stream, event = (ctypes.c_void_p() for _ in range(3))
    call("cuDevicePrimaryCtxRetain", 7000, ctypes.byref(context), 0)
    call("cuCtxPushCurrent", 4000, context)
    call("cuStreamCreateWithPriority", 5050, ctypes.byref(stream), 1, 0)
    call("cuEventCreate", 2000, ctypes.byref(event), 2)
    call("cuEventRecord", 2000, event, stream)
    yield stream.value, event.value
    call("cuEventDestroy", 4000, event)
    call("cuStreamDestroy", 4000, stream)
    call("cuCtxPopCurrent", 4000, ctypes.byref(context))


@pytest.mark.parametrize("after", ["stream", "event"])
def test_rows_go_from_gpu_to_gpu(engine, other, server, stream_and_event, after):
    stream, event = stream_and_event
    item, owner = noise((3, 8)), np.zeros(1)
    pool = on_gpu(np.zeros((1, 3, 8), np.float32))
    assert pool.__dlpack_device__() == (2, 0)
    receiver = kvferry.EmbeddingReceiver(other, pool)
    receiver.stage(1, [(server.url, 1, 3)])
    sender = kvferry.EmbeddingSender(engine, server.url)
    sender.begin(1)
    ready = (
        engine.ready_after_stream(stream) if after == "stream" else engine.ready_after_event(event, 0, owner)
    )
    alive = weakref.ref(owner)
    del owner
    assert (alive() is not None) == (after == "event")
    sender.send(1, on_gpu(item), ready=ready)
    settle_until_ended(receiver)[1].outcome.check()
    assert concluded(sender).outcome and np.array_equal(on_host(pool, item), item)
    engine.close()
    assert alive() is None


def test_a_torch_tensor_waits_for_torchs_current_stream():
    source = """
        import os, sys, types, kvferry
        class Asked(Exception): pass
        def current_stream(device): raise Asked(device)
        sys.modules["torch"] = sys.modules["torch.utils"] = types.SimpleNamespace()
        sys.modules["torch.cuda"] = types.SimpleNamespace(current_stream=current_stream)
        rows = kvferry.allocate_gpu_memory((3, 8), "bf16", device=kvferry.gpu_count() - 1)
        sys.modules["torch.utils.dlpack"] = types.SimpleNamespace(to_dlpack=lambda tensor: rows.__dlpack__())
        with kvferry.BootstrapServer("127.0.0.1:0") as server, kvferry.Engine() as engine:
            try:
                kvferry.EmbeddingSender(engine, server.url).send(1, type("torch._C.TensorBase", (), {})())
            except Asked as asked:
                print(asked)
        del rows, engine  # The double aborts for memory that is never freed.
    """
    assert run_python(source) == f"{GPUS - 1}\n"


def test_export_and_import():
    array = noise((4, 8))
    tensor = on_gpu(array)
    assert "posix_descriptor" in kvferry.handle_kinds(tensor)
    export = kvferry.GpuExport(tensor, "posix_descriptor")
    del tensor
    near, far = socket.socketpair()
    with near, far, ThreadPoolExecutor(1) as thread:
        sending = thread.submit(export.send_descriptors, near)
        imported = kvferry.import_gpu_memory(export.description(), socket=far, shape=(4, 8), dtype="fp32")
        sending.result()
    assert np.array_equal(on_host(imported, array), array) and not export.stale()
    with pytest.raises(ValueError, match="unknown kind"):
        kvferry.GpuExport(imported, "pigeon")


def test_pinned_memory_is_an_ordinary_array():
    pinned = kvferry.allocate_pinned_memory((4, 8), np.float32)
    kvferry.copy_memory(pinned, on_gpu(noise((4, 8))))
    assert np.array_equal(pinned, noise((4, 8)))


@needs_two_gpus
def test_a_group_broadcasts_by_nccl(new_engine, server):
    source = noise((2, 4, 64))

    def work(rank):
        cache = on_gpu(source * (1 - rank), rank)
        nccl = kvferry.Nccl(device=rank, buffer_bytes=1 << 20)
        try:
            group = kvferry.Group(new_engine(), server.url, "node", size=2, rank=rank, nccl=nccl)
        except kvferry.UnavailableError as error:
            pytest.skip(str(error))
        with group:
            group.register_cache("device", kvferry.KvLayout(kvferry.KvPart(cache, "layer page dim")))
            group.broadcast(0, "device", range(4), "device", range(4)).wait()
        return on_host(cache, source)

    assert all(np.array_equal(seen, source) for seen in on_each_rank(work))


def test_a_group_shares_memory(new_engine, server):
    def work(rank):
        mine = on_gpu(noise(64, seed=rank))
        with kvferry.Group(new_engine(), server.url, "node", size=2, rank=rank) as group:
            by_rank = group.share_gpu_memory(mine, "fp32").by_rank
        assert by_rank[rank] is mine
        return np.array_equal(on_host(by_rank[1 - rank], noise(64)), noise(64, seed=1 - rank))

    assert all(on_each_rank(work))


@pytest.mark.parametrize("variables", [{}, {"MC_FORCE_TCP": "1"}])
def test_a_batch_of_the_drop_in_may_mix_host_and_gpu_memory(engine, other, monkeypatch, variables):
    def address(tensor):
        with engine.register(tensor, "it"):
            return other.peer(engine.address).region("it").address

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    data = noise((2, 4096))
    sources = [on_gpu(data[0]), data[1]]
    targets = [on_gpu(np.zeros_like(data[0])) for _ in data]
    ours, theirs = ([address(tensor) for tensor in side] for side in (sources, targets))
    sizes = [data[0].nbytes] * 2
    near, far = start_engine(), start_engine()
    assert near.batch_register_memory(ours, sizes) == far.batch_register_memory(theirs, sizes) == 0
    assert near.batch_transfer_sync_write(f"127.0.0.1:{far.get_rpc_port()}", ours, theirs, sizes) == 0
    assert np.array_equal([on_host(target, data[0]) for target in targets], data)
    del near, far  # Before their memory goes.
