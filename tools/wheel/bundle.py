"""bundle.py WHEEL TOOLCHAIN FOLDER: writes the wheel to FOLDER, with its libraries and their licences."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

# The conda packages whose code is in the wheel. GCC's runtime exception asks for no notice.
BUNDLED = [
    "cli11",
    "fmt",
    "libboost-headers",
    "libhwloc",
    "libsodium",
    "libxml2-16",
    "nlohmann_json",
    "spdlog",
]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def rename_symbols(names: dict[str, str], files: list[Path]) -> None:
    with tempfile.NamedTemporaryFile("w") as table:
        table.writelines(f"{old} {new}\n" for old, new in names.items())
        table.flush()
        for file in files:
            run("patchelf", "--rename-dynamic-symbols", table.name, file)


def drop_libiconv(tree: Path) -> None:
    """libxml2 gets glibc's iconv instead, so that the wheel holds no LGPL code."""
    (libiconv,), (libxml2,) = tree.glob("kvferry.libs/libiconv*"), tree.glob("kvferry.libs/libxml2*")
    run("patchelf", "--remove-needed", libiconv.name, libxml2)
    rename_symbols({f"lib{name}": name for name in ("iconv", "iconv_open", "iconv_close")}, [libxml2])
    libiconv.unlink()


def make_symbols_private(tree: Path) -> None:
    """auditwheel renames only the files, so a host's own hwloc or libsodium would still take our calls."""
    bundled = sorted(tree.glob("kvferry.libs/*"))
    lines = run("nm", "--dynamic", "--defined-only", "--portability", "--print-file-name", *bundled)
    symbols = [line.rpartition(": ")[2].split() for line in lines.splitlines()]
    names = {name.partition("@")[0] for name, kind, *_ in symbols if kind != "A"}
    users = list(tree.glob("kvferry/lib/libkvferry.so.*"))
    rename_symbols({name: f"kvferry_{name}" for name in names}, bundled + users)


def add_licences(tree: Path, toolchain: Path) -> None:
    (metadata,) = tree.glob("*.dist-info")
    licences = metadata / "licenses"
    for name in BUNDLED:
        (record,) = toolchain.glob(f"conda-meta/{name}-[0-9]*.json")
        package = Path(json.loads(record.read_text())["link"]["source"])
        shutil.copytree(package / "info/licenses", licences / name)
    nanobind = distribution("nanobind")
    # The hash map inside nanobind has its licence only in its header's first comment.
    header = Path(str(nanobind.locate_file("nanobind/ext/robin_map/include/tsl/robin_map.h"))).read_text()
    texts = {"nanobind": nanobind.read_text("licenses/LICENSE"), "robin_map": header[: header.index("#")]}
    for name, text in texts.items():
        (licences / name).mkdir()
        (licences / name / "LICENSE").write_text(text or sys.exit(f"{name} has no licence file"))


def main(wheel: Path, toolchain: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tag = f"manylinux_2_28_{platform.machine()}"
        run("auditwheel", "repair", "--plat", tag, "--only-plat", "--wheel-dir", scratch, wheel)
        run("wheel", "unpack", "--dest", scratch, *scratch.glob("*.whl"))
        (tree,) = scratch.glob("kvferry-*/kvferry")
        drop_libiconv(tree.parent)
        make_symbols_private(tree.parent)
        add_licences(tree.parent, toolchain)
        run("wheel", "pack", "--dest-dir", folder, tree.parent)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
