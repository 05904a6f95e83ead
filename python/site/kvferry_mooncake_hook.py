"""Makes `mooncake.engine` the kvferry drop-in, if KVFERRY_MOONCAKE says so.

It runs as every such interpreter starts, so it lies outside the package and loads nothing until asked.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_LIBRARIES = os.path.join(os.path.dirname(__file__), "kvferry", "lib")


class _Engine:
    """Goes before every other finder, so that it wins over an installed Mooncake."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin="kvferry") if name == "mooncake.engine" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = vars(import_module("kvferry.mooncake"))
        vars(module).update({name: value for name, value in ours.items() if not name.startswith("_")})


class _Package:
    """Goes after them, and stands in for a Mooncake that is not installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "mooncake":
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [_LIBRARIES]  # Where TokenSpeed looks for the C library.
        return spec


def install() -> None:
    given = os.environ.get("KVFERRY_MOONCAKE", "")
    value = given.strip().lower()
    if value in ("", "0", "false", "no", "off"):
        return
    if value not in ("1", "true", "yes", "on"):
        print(f"kvferry: KVFERRY_MOONCAKE is {given!r}, and so is ignored; use 1 or 0", file=sys.stderr)
    elif not any(isinstance(finder, _Engine) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Engine())
        sys.meta_path.append(_Package())
        library = os.path.join(_LIBRARIES, "libtokenspeed_transfer_engine.so")
        os.environ.setdefault("TOKENSPEED_MOONCAKE_LIBRARY", library)
