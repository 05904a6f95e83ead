"""What only the drop-in does: its settings, its log, and taking Mooncake's place."""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mooncake_target import Target, pattern, start_engine

import kvferry
from kvferry.mooncake import TransferEngine

SITE = Path(kvferry.__file__).parent.parent


@pytest.fixture
def write():
    """Writes 8 bytes from an engine that starts at the first call, after the test has set its variables."""
    source, engines = pattern(1, 8), []

    def to(session, address):
        if not engines:
            engines.append(start_engine())
            engines[0].register_memory(source.ctypes.data, 8)
        return engines[0].transfer_sync_write(session, source.ctypes.data, address, 8)

    yield to
    engines.clear()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def only_line(capfd):
    (line,) = [line for line in capfd.readouterr().err.splitlines() if " failed: " in line]
    return line


@pytest.mark.parametrize(("variables", "transport"), [({}, "shm"), ({"MC_FORCE_TCP": "0"}, "tcp")])
def test_mc_force_tcp_holds_on_one_host(write, capfd, variables, transport):
    with Target(KVFERRY_LOG_LEVEL="info", **variables) as far:
        assert write(far.session, far.base) == 0
    assert f"uses {transport}" in capfd.readouterr().err


def test_a_peer_that_restarts_on_its_one_port_just_works(write):
    port = f" {free_port()}\r\n"
    for _ in range(2):
        with Target(MC_MIN_RPC_PORT=port, MC_MAX_RPC_PORT=port) as far:
            assert far.port == int(port)
            assert write(far.session, far.base) == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MC_MIN_RPC_PORT", "20000"),
        ("MC_GID_INDEX", "three"),
        ("MC_MTU", "9000"),
        ("MC_TRANSFER_TIMEOUT", "5s"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, capfd, name, value):
    monkeypatch.setenv(name, value)
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == -1
    assert name in only_line(capfd)


def test_with_a_metadata_service_the_name_is_the_address(capfd):
    engine, name = TransferEngine(), f"127.0.0.1:{free_port()}"
    assert engine.initialize("127.0.0.1", "127.0.0.1:2379", "tcp", "") == -1
    assert "needs a port" in only_line(capfd)
    assert engine.initialize(name, "127.0.0.1:2379", "tcp", "") == 0
    assert start_engine().send_probe(name) == 0


def test_an_ipv6_session_needs_no_brackets(write):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback address")
    with Target("::1") as far:
        assert write(f"::1:{far.port}", far.base) == 0
        assert write(f"[::1]:{far.port}", far.base) == 0


def test_a_peer_with_another_secret_is_logged(write, capfd):
    with Target(KVFERRY_SECRET="another") as far:
        assert write(far.session, far.base) == -1
    line = only_line(capfd)
    assert far.session in line
    assert "KVFERRY_SECRET" in line


def test_a_peer_that_is_not_kvferry_is_logged(write, capfd):
    with socket.create_server(("127.0.0.1", 0)) as server:
        hang_up = threading.Thread(target=lambda: server.accept()[0].close())
        hang_up.start()
        assert write(f"127.0.0.1:{server.getsockname()[1]}", 4096) == -1
        hang_up.join()
    assert "not a kvferry engine" in only_line(capfd)


def test_each_failure_is_logged_once_with_its_peer_and_cause(write, capfd):
    with Target() as far:
        assert write(far.session, far.base) == 0
        assert far("engine.unregister_memory(base)") == 0
        assert write(far.session, far.base) == -1
    (line,) = capfd.readouterr().err.splitlines()
    assert f"a write to {far.session} failed" in line
    assert hex(far.base) in line


def test_a_paused_peer_costs_only_the_timeout(write, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "5")
    with Target() as far:
        assert write(far.session, far.base) == 0
        far("pool.fill(0)")
        far.process.send_signal(signal.SIGSTOP)
        os.waitpid(far.process.pid, os.WUNTRACED)
        assert write(far.session, far.base) == -1
        far.process.send_signal(signal.SIGCONT)
        assert write(far.session, far.base + 8) == 0
        assert not far.pool()[:8].any()


def test_a_forked_child_is_refused_and_the_parent_goes_on(write, capfd):
    with Target() as far:
        assert write(far.session, far.base) == 0
        if (child := os.fork()) == 0:
            os._exit(-write(far.session, far.base))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        assert "forked" in only_line(capfd)
        assert write(far.session, far.base) == 0


def test_the_interpreter_may_exit_under_daemon_threads():
    code = """
import threading
from mooncake_target import start_engine
engine, busy = start_engine(), threading.Barrier(5)
def probe():
    busy.wait()
    while True:
        engine.send_probe(f"127.0.0.1:{engine.get_rpc_port()}")
for _ in range(4):
    threading.Thread(target=probe, daemon=True).start()
busy.wait()
engine.send_probe(f"127.0.0.1:{engine.get_rpc_port()}")
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, timeout=60)


def test_misuse_fails_and_says_why(capfd):
    engine = TransferEngine()
    assert engine.register_memory(4096, 1) == -1
    assert "not been initialised" in only_line(capfd)
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.transfer_check_status(7) == -1
    assert "the id 7" in only_line(capfd)
    assert engine.write_bytes_to_buffer(engine.allocate_managed_buffer(8), b"ab", 3) == -1
    assert "shorter" in only_line(capfd)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs code in an environment that has kvferry's files as a wheel installs them, and no Mooncake."""
    root = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    (packages,) = root.glob("lib/*/site-packages")
    for name in ("kvferry", "kvferry_mooncake.pth", "kvferry_mooncake_hook.py"):
        (packages / name).symlink_to(SITE / name)

    def run(code, **variables):
        done = subprocess.run(
            [root / "bin/python", "-c", code], env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return (done.stdout + done.stderr).strip()

    return run


WHOSE = "from mooncake.engine import TransferEngine as T; print(T.__module__)"


@pytest.mark.parametrize("value", ["1", " True\r"])
def test_the_variable_makes_mooncake_ours_in_children_too(python, value):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WHOSE!r}])"
    assert python(child, KVFERRY_MOONCAKE=value) == "kvferry.mooncake"


@pytest.mark.parametrize("variables", [{}, {"KVFERRY_MOONCAKE": ""}, {"KVFERRY_MOONCAKE": "0"}])
def test_without_it_nothing_changes(python, variables):
    code = "import importlib.util as u, sys; print(u.find_spec('mooncake'), 'kvferry' in str(sys.modules))"
    assert python(code, **variables) == "None False"


def test_a_value_that_means_neither_is_named(python):
    assert "KVFERRY_MOONCAKE is 'maybe'" in python("", KVFERRY_MOONCAKE="maybe")


def test_an_installed_mooncake_keeps_its_other_modules(python, tmp_path):
    (tmp_path / "mooncake").mkdir()
    for name, text in [
        ("__init__", ""),
        ("engine", "class TransferEngine: ..."),
        ("store", "print('store')"),
    ]:
        (tmp_path / "mooncake" / f"{name}.py").write_text(text)
    code = f"{WHOSE}; import mooncake.store"
    assert python(code, PYTHONPATH=str(tmp_path), KVFERRY_MOONCAKE="1") == "kvferry.mooncake\nstore"
    assert python(code, PYTHONPATH=str(tmp_path)) == "mooncake.engine\nstore"


def test_tokenspeed_finds_the_c_library_both_ways(python):
    code = """
import ctypes, importlib.util, os
assert importlib.util.find_spec("mooncake.engine")
(folder,) = importlib.util.find_spec("mooncake").submodule_search_locations
for path in (folder + "/libtokenspeed_transfer_engine.so", os.environ["TOKENSPEED_MOONCAKE_LIBRARY"]):
    print(ctypes.CDLL(path).ts_mooncake_abi_version())
"""
    assert python(code, KVFERRY_MOONCAKE="1") == "1\n1"
