import inspect
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from handoff import PATIENCE, python, run_python

import kvferry

ROOT = Path(__file__).resolve().parents[2]


def test_the_package_carries_the_command():
    printed = subprocess.check_output([sys.executable, "-m", "kvferry", "--version"], text=True, timeout=60)
    assert kvferry.__version__ in printed


def test_importing_it_imports_no_framework():
    assert (
        run_python("import sys, kvferry; print({'asyncio', 'numpy', 'torch'} & set(sys.modules))")
        == "set()\n"
    )


def test_the_stub_is_the_modules(tmp_path):
    command = [sys.executable, "-m", "nanobind.stubgen", "-qP", "-m", "kvferry._core", "-o"]
    subprocess.run([*command, tmp_path / "_core.pyi"], check=True, timeout=PATIENCE)
    stub = ROOT / "python/kvferry/_core.pyi"
    assert stub.read_text() == (tmp_path / "_core.pyi").read_text(), f"run: {' '.join(command)} {stub}"


def test_everything_is_exported_and_has_a_docstring():
    public = {name for name in vars(kvferry._core) if not name.startswith("_")}
    assert public - set(kvferry.__all__) == {"version"}
    for name in public:
        each = getattr(kvferry._core, name)
        members = vars(each) if inspect.isclass(each) else {}
        for member in [each, *(value for key, value in members.items() if not key.startswith("_"))]:
            assert re.sub(r"^\w+\(.*", "", member.__doc__).strip(), member


def test_statuses_are_the_librarys_in_its_order_and_each_has_an_exception():
    header = (ROOT / "include/kvferry/outcome.hpp").read_text()
    assert re.findall(r"^  (\w+), +///<", header, re.MULTILINE) == list(kvferry.Status)
    for status in list(kvferry.Status)[1:]:
        with pytest.raises(kvferry.Error) as raised:
            kvferry.Outcome(status, "why").check()
        error = pickle.loads(pickle.dumps(raised.value))
        assert (error.status, str(error)) == (status, "why")


def test_the_manuals_first_handoff():
    manual = (ROOT / "docs/python.md").read_text()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    encode, prefill = re.findall(r"```python\n(.*?)```", manual.replace("8998", str(port)), re.DOTALL)[:2]
    with subprocess.Popen(python(encode)) as encoder:
        try:
            assert run_python(prefill) == "(257, 384) 1.0\n"
            assert encoder.wait(PATIENCE) == 0
        finally:
            encoder.kill()
