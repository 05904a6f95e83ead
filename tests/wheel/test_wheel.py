"""What an installed manylinux wheel holds, needs and exports. `./dev wheel` runs this."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

import kvferry

PACKAGE = Path(kvferry.__file__).parent
(LIBRARY,) = PACKAGE.glob("lib/libkvferry.so.*")
C_LIBRARY = PACKAGE / "lib/libtokenspeed_transfer_engine.so"
EXTENSIONS = sorted(PACKAGE.glob("*.so"))
BUNDLED = sorted(PACKAGE.parent.glob("kvferry.libs/*"))
PROGRAM = PACKAGE / "bin/kvferry"
EVERY_FILE = [LIBRARY, C_LIBRARY, PROGRAM, *EXTENSIONS, *BUNDLED]


def run(*command, **variables):
    environment = os.environ | variables
    return subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True, timeout=120)


def exported(file):
    """Leaves out the names of symbol versions, which are absolute symbols."""
    lines = run("nm", "--dynamic", "--defined-only", "--demangle", file).splitlines()
    return [name for _, kind, name in (line.split(maxsplit=2) for line in lines) if kind != "A"]


def test_it_is_the_installed_package_that_runs():
    assert PACKAGE.is_relative_to(sys.prefix)
    assert "manylinux_2_28" in distribution("kvferry").read_text("WHEEL")


@pytest.mark.parametrize("file", EVERY_FILE, ids=lambda file: file.name)
def test_a_file_needs_only_the_wheel_and_what_every_system_has(file):
    section = run("readelf", "--dynamic", file)
    outside = set(re.findall(r"\(NEEDED\).*\[(.*)\]", section)) - {other.name for other in EVERY_FILE}
    system = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+|z))\.so\.\d")
    assert [name for name in outside if not system.fullmatch(name)] == []
    folders = ":".join(re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", section)).split(":")
    assert [folder for folder in folders if folder and not folder.startswith("$ORIGIN")] == []


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ([LIBRARY], "(.* for )?kvferry::"),
        ([C_LIBRARY], "ts_mooncake_"),
        (EXTENSIONS, "PyInit_"),
        (BUNDLED, "kvferry_"),
    ],
)
def test_no_name_can_clash_with_the_hosts(files, pattern):
    names = [name for file in files for name in exported(file)]
    assert names
    assert [name for name in names if not re.match(pattern, name)] == []


def test_no_call_can_reach_a_hosts_copy_of_a_bundled_library():
    for file in EVERY_FILE:
        wanted = run("nm", "--dynamic", "--undefined-only", "--demangle", file)
        assert re.findall(r" ((?:hwloc_|sodium_|crypto_|randombytes_|xml|fmt::|spdlog::).*)", wanted) == []


def test_every_module_shares_the_systems_exception_handling():
    for file in (LIBRARY, C_LIBRARY, PROGRAM, *EXTENSIONS):
        assert "__gxx_personality_v0@CXXABI" in run("nm", "--dynamic", "--undefined-only", file)


@pytest.mark.parametrize("variables", [{}, {"LD_LIBRARY_PATH": ""}], ids=["oldest", "newest"])
def test_errors_cross_modules_after_the_host_has_loaded_its_libstdcxx(variables):
    code = """
import ctypes
ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
from kvferry.mooncake import TransferEngine
engine = TransferEngine()
print(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", ""), flush=True)
try:
    engine.read_bytes_from_buffer(0, 1)
except ValueError as error:
    print(error)
"""
    printed = run(sys.executable, "-c", code, MC_MTU="9000", **variables)
    assert re.fullmatch(r".*MC_MTU.*\n-1\nthe address is 0\n", printed)
    with pytest.raises(subprocess.CalledProcessError) as refused:  # libkvferry throws; the command catches.
        run(PROGRAM, "bootstrap", "--listen", "127.0.0.1:99999", **variables)
    assert refused.value.returncode > 0
    assert "99999" in refused.value.output


def test_the_bundled_hwloc_reads_this_machine():
    (hwloc,) = [file for file in BUNDLED if "hwloc" in file.name]
    code = """
import ctypes, sys
hwloc, topology = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
print(hwloc.kvferry_hwloc_topology_init(ctypes.byref(topology)), hwloc.kvferry_hwloc_topology_load(topology))
"""
    assert run(sys.executable, "-c", code, hwloc).splitlines()[-1] == "0 0"


def test_it_holds_the_gpu_kernel_and_the_nccl_back_end():
    image = LIBRARY.read_bytes()
    for mark in (0xBA55ED50.to_bytes(4, "little"), b".target sm_80", b"libnccl.so"):  # A fatbin starts so.
        assert mark in image


def test_the_command_moves_bytes():
    command = Path(sys.prefix, "bin/kvferry")
    assert kvferry.__version__ in run(command, "--version")
    run(command, "demo", "embeddings", "--rows", "64", "--hidden", "64", KVFERRY_SECRET="the test's own")


def test_the_hook_gives_the_drop_in_and_the_c_library():
    code = """
import ctypes, os
print(ctypes.CDLL(os.environ["TOKENSPEED_MOONCAKE_LIBRARY"]).ts_mooncake_abi_version())
from mooncake.engine import TransferEngine
print(TransferEngine.__module__)
"""
    assert run(sys.executable, "-c", code, KVFERRY_MOONCAKE="1").split() == ["1", "kvferry.mooncake"]


def test_it_carries_the_licence_of_each_bundled_library():
    owners = {file.parts[2] for file in distribution("kvferry").files if file.parts[1:2] == ("licenses",)}
    assert {"fmt", "libboost-headers", "nanobind", "spdlog"} <= owners
    for file in BUNDLED:
        assert [owner for owner in owners if owner.startswith(file.name.partition("-")[0])]
