"""The frameworks' own wrappers of Mooncake, unmodified, on the drop-in.

KVFERRY_TEST_FRAMEWORKS names a folder that holds the `sglang`, `vllm` and `tokenspeed` of their published
wheels. Only the files named here are loaded; mocks stand in for the rest, and for torch and zmq.
"""

import importlib.util
import os
import site
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
from mooncake_target import pattern

import kvferry.mooncake

SOURCES = os.environ.get("KVFERRY_TEST_FRAMEWORKS")
HOST, PAGE = "127.0.0.1", 4096
OURS, THEIRS = np.array([5, 0, 3, 4]), np.array([1, 7, 2, 3])

pytestmark = pytest.mark.skipif(not SOURCES, reason="KVFERRY_TEST_FRAMEWORKS names no folder of sources")


@pytest.fixture(autouse=True, params=[{}, {"MC_FORCE_TCP": "1"}], ids=["shm", "tcp"])
def drop_in(request, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    with patch.dict(sys.modules), patch.dict(os.environ, request.param, KVFERRY_MOONCAKE="1"):
        site.addsitedir(Path(kvferry.__file__).parent.parent)  # Runs the hook, as Python's start does.
        assert import_module("mooncake.engine").TransferEngine is kvferry.mooncake.TransferEngine
        yield


def stand_in(*names):
    sys.modules.update({name: MagicMock(name=name) for name in names})


def load(name):
    spec = importlib.util.spec_from_file_location(name, Path(SOURCES, name.replace(".", "/") + ".py"))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Pool:
    """Eight pages, with as much of a tensor as the wrappers use."""

    def __init__(self, seed):
        self.pages = pattern(seed, 8 * PAGE).reshape(8, PAGE)
        self.base, self.nbytes = self.pages.ctypes.data, self.pages.nbytes

    def data_ptr(self):
        return self.base


@pytest.fixture
def pools():
    """Two pools, and a batch of pages between them. `landed` checks every byte and starts over."""
    near, far = Pool(1), Pool(2)
    before, after = far.pages.copy(), far.pages.copy()
    after[THEIRS] = near.pages[OURS]

    def landed(whole=False):
        assert np.array_equal(far.pages, near.pages if whole else after)
        far.pages[:] = before

    batch = [(near.base + OURS * PAGE).tolist(), (far.base + THEIRS * PAGE).tolist(), [PAGE] * len(OURS)]
    return SimpleNamespace(near=near, far=far, batch=batch, landed=landed)


def test_sglang(pools):
    stand_in("psutil", "zmq", "zmq.auth.thread", "sglang.srt.runtime_context")
    stand_in("sglang.srt.utils.common", "sglang.srt.utils.device")
    sys.modules["sglang.srt.utils.common"].run_with_deadline = lambda call, **_: call()
    load("sglang.srt.environ")
    load("sglang.srt.utils.network")
    load("sglang.srt.distributed.device_communicators.kv_transfer_engine")
    module = load("sglang.srt.distributed.device_communicators.mooncake_transfer_engine")

    near, far = module.init_mooncake_transfer_engine(HOST, 0), module.MooncakeTransferEngine(HOST, 1)
    near.register(pools.near.base, pools.near.nbytes)
    for _ in range(2):  # It tolerates the code for an overlap, and raises for any other.
        far.batch_register([pools.far.base], [pools.far.nbytes])
    session = far.get_session_id()
    assert near.send_probe(session) == 0
    assert near.batch_transfer_sync(session, *pools.batch) == 0
    pools.landed()
    assert near.transfer_sync(session, pools.near.base, pools.far.base, pools.near.nbytes) == 0
    pools.landed(whole=True)
    assert far.batch_deregister([pools.far.base]) == 0
    assert near.batch_transfer_sync(session, *pools.batch) < 0
    near.deregister(pools.near.base)


def test_vllm_kv(pools):
    stand_in("vllm.logger")
    api = load("vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer.backend")
    module = load("vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer.te")

    engine = import_module("mooncake.engine").TransferEngine
    near, far = (
        module.TransferEngineBackend(engine_cls=engine, hostname=HOST, protocol="rdma", device_name="")
        for _ in range(2)
    )
    module.logger.info.assert_not_called()  # It would say that it fell back from arrays to lists.
    near.register_regions([api.MemoryRegion(pools.near.base, pools.near.nbytes)])
    far.register_regions([region := api.MemoryRegion(pools.far.base, pools.far.nbytes)])
    session, write = f"{HOST}:{far.rpc_port}", api.TransferOp.WRITE
    columns = np.array(pools.batch, np.uint64)
    assert near.transfer_sync_arrays(session, write, *columns).state is api.TransferState.COMPLETED
    pools.landed()
    ranges = [api.RangeRequest(theirs, ours, size) for ours, theirs, size in zip(*pools.batch, strict=True)]
    events = far.transfer(f"{HOST}:{near.rpc_port}", api.TransferOp.READ, ranges)
    assert {event.state for event in events} == {api.TransferState.COMPLETED}
    pools.landed()
    far.unregister_regions([region])
    assert near.transfer_sync_arrays(session, write, *columns).state is api.TransferState.FAILED


def test_vllm_embeddings(pools):
    stand_in("torch", "vllm.logger")
    module = load("vllm.distributed.ec_transfer.ec_connector.mooncake.transfer")

    near, far = (module.MooncakeTransfer(HOST, "rdma") for _ in range(2))
    assert far.register_memory(pools.far) == 0
    for _ in range(2):  # It registers its sources for each push.
        held = near.acquire_sources([pools.near])
        near.write(far.local_session(), *pools.batch)
        assert near.release_sources(held)
        pools.landed()
    assert far.unregister_memory(pools.far)
    near.acquire_sources([pools.near])
    with pytest.raises(RuntimeError, match="failed with status -1"):
        near.write(far.local_session(), *pools.batch)
    near.close()


def test_tokenspeed(pools):
    module = load("tokenspeed.runtime.pd.base.mooncake_engine")

    near, far = (module.MooncakeTransferEngine(HOST, gpu) for gpu in range(2))
    assert near.register(pools.near.base, pools.near.nbytes) == 0
    assert far.register(pools.far.base, pools.far.nbytes) == 0
    session = far.get_session_id()
    assert near.batch_transfer_sync(session, *pools.batch) == 0
    pools.landed()
    fields = np.array([[pools.near.base + at, PAGE, pools.far.base + at, PAGE, 2048] for at in (0, 2048)])
    assert near.batch_transfer_sync_pages(session, OURS, THEIRS, fields, max_batch_size=3) == 0
    pools.landed()
    whole = (session, pools.near.base, pools.far.base, pools.near.nbytes)
    assert near.transfer_sync(*whole) == 0
    pools.landed(whole=True)
    batch = near.transfer_submit_write(*whole)
    while (status := near.transfer_check_status(batch)) == 0:  # The engine's timeout ends this.
        os.sched_yield()
    assert status == 1
    pools.landed(whole=True)
    far.deregister(pools.far.base)
    assert near.transfer_sync(*whole) < 0
