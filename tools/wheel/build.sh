#!/usr/bin/env bash
# build.sh PYTHON...: makes a manylinux_2_28 wheel for each interpreter in dist/, and tests it. See docs/install.md.
set -euo pipefail
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
root=$(realpath "$here/../..")
work=$root/.cache/wheel
toolchain=$work/toolchain
machine=$(uname -m)
platform=linux-${machine/x86_64/64}

# The libxml2 that hwloc needs is the build without ICU.
toolchain_packages=("gxx_impl_$platform=12.4" "sysroot_$platform=2.28" cli11=2.3 fmt=9.1 libboost-headers=1.84
  "libhwloc=2.15=default*" libsodium=1.0.20 "libxml2-16=2.15.4=hbdfff7e*" nlohmann_json=3.11 patchelf=0.19 spdlog=1.11)
build_tools=(auditwheel==6.8.2 nanobind==3.1.0 scikit-build-core==1.2.1 wheel==0.48.0)
test_tools=(nanobind==3.1.0 numpy pytest==9.2.0)
# What GCC 12's headers call and GCC 7's libstdc++ lacks. None holds state that modules must share.
newer_objects=(eh_ptr.o floating_from_chars.o floating_to_chars.o fs_dir.o fs_ops.o fs_path.o functexcept.o
  lt4-string-inst.o lt5-sstream-inst.o memory_resource.o snprintf_lite.o sstream-inst.o string-inst.o)

fail() { printf 'dev: %s\n' "$*" >&2 && exit 1; }

# conda_environment FOLDER ARGUMENT...
conda_environment() {
  [[ -f $1/pins && $(<"$1/pins") == "$*" ]] && return
  command -v micromamba >/dev/null ||
    fail "the wheel's compiler comes through micromamba, which is missing: it is one program, and the" \
      "Mamba project's manual says how to install it, under 'Micromamba Installation'"
  rm -rf "$1"
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
  echo "$*" >"$1/pins"
}

# The process keeps one C++ runtime, the system's, so exceptions and strings pass between modules as usual.
# Linking with the oldest one that manylinux_2_28 allows makes a call to anything newer a link error.
prepare_toolchain() (
  conda_environment "$toolchain" "${toolchain_packages[@]}"
  conda_environment "$work/runtime" --no-deps libstdcxx-ng=7.5
  sed -i /^Requires.private/d "$toolchain/lib/pkgconfig/hwloc.pc" # Only a static link needs libxml2's files.
  cd "$work/runtime"
  rm -f ./*.o newer.a
  ar x "$("$CXX" -print-file-name=libstdc++.a)" "${newer_objects[@]}"
  "$CXX" -O2 -fPIC -c "$here/runtime.cc"
  ar rcs newer.a ./*.o
  echo "GROUP(\"$PWD/lib/libstdc++.so.6\" \"$PWD/newer.a\")" >libstdc++.so
)

# build_wheel VENV FOLDER. All interpreters share one build tree, so only the extensions compile again.
build_wheel() {
  rm -f "$work/build/CMakeCache.txt" # CMake reads these variables only when it has none.
  # The system's headers come last: they have verbs.h and, on Debian, part of Python's.
  CXXFLAGS="-isystem $toolchain/include -idirafter /usr/include" \
    LDFLAGS="-L$work/runtime -pthread -Wl,--exclude-libs,ALL,--as-needed,-rpath-link,$toolchain/lib" \
    CMAKE_PREFIX_PATH=$toolchain PKG_CONFIG_LIBDIR=$toolchain/lib/pkgconfig \
    "$1/bin/pip" wheel --verbose --no-build-isolation --no-deps --wheel-dir "$2" "$root" \
    --config-settings={build-dir="$work/build",cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache} \
    --config-settings=cmake.define.CMAKE_PROJECT_TOP_LEVEL_INCLUDES="$here/packages.cmake" \
    --config-settings=cmake.define.CMAKE_MODULE_LINKER_FLAGS_RELEASE="-Wl,--version-script=$here/extension.map"
}

# test_wheel PYTHON WHEEL, in a fresh environment outside the checkout, on the oldest libstdc++.
test_wheel() {
  "$1" -m venv --clear "$scratch/venv"
  "$scratch/venv/bin/pip" install --quiet "$2" "${test_tools[@]}"
  env --chdir="$scratch" --unset=PYTHONPATH LD_LIBRARY_PATH="$work/runtime/lib" \
    timeout 600 "$scratch/venv/bin/pytest" -q "$root/tests/wheel" "$root/tests/python"
}

make_wheel() {
  local tag venv wheel
  tag=$("$1" -c 'import sys; print(sys.implementation.cache_tag) if sys.version_info >= (3, 10) else sys.exit(1)') ||
    fail "$1 is not Python 3.10 or later"
  prepare_toolchain
  venv=$work/$tag
  [[ -x $venv/bin/pip ]] || "$1" -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet "${build_tools[@]}"
  rm -rf "$scratch"/{raw,bundled} && mkdir -p "$scratch"/{raw,bundled} "$root/dist"
  build_wheel "$venv" "$scratch/raw"
  PATH=$venv/bin:$toolchain/bin:$PATH "$venv/bin/python" "$here/bundle.py" "$scratch"/raw/*.whl "$toolchain" "$scratch/bundled"
  wheel=$(echo "$scratch"/bundled/*.whl)
  "$venv/bin/auditwheel" show "$wheel"
  test_wheel "$1" "$wheel"
  mv "$wheel" "$root/dist"
  echo "dist/${wheel##*/}"
}

export CXX=$toolchain/bin/$machine-conda-linux-gnu-g++ PIP_DISABLE_PIP_VERSION_CHECK=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] ||
  fail "the wheel holds the GPU kernel, which needs nvcc: install the CUDA toolkit, 12.3 or later"
for python in "${@:-python3}"; do make_wheel "$python"; done
