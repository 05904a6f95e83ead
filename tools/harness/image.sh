# shellcheck shell=bash
# The guest's kernel and initramfs, made from this distribution's packages without installing them.
# Sourced by with-rdma, which provides `need` and `cannot`.

# apt with package lists of our own, so that stale or missing ones need no root to refresh.
own_apt() {
  "apt-$1" -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/lists" -o Acquire::Languages=none "${@:2}"
}

kernel_release() {
  local architecture meta
  architecture=$(dpkg --print-architecture)
  # Debian 12's newer kernel (its 6.1 has a weaker Soft-RoCE), then Debian's default, then Ubuntu's.
  for meta in "linux-image-6.12-$architecture" "linux-image-$architecture" linux-image-generic; do
    own_apt cache depends "$meta" 2>/dev/null | grep -oP 'Depends: linux-image-\K[0-9]\S+' && return
  done
  return 1
}

# Unpacks the packages into root/. Ubuntu keeps the modules in two of their own.
unpack_packages() {
  local release=$1 packages file
  mapfile -t packages < <(own_apt cache pkgnames linux- |
    grep -xE "linux-(image|modules|modules-extra)-${release//+/\\+}")
  own_apt get download "${packages[@]}" busybox-static
  mkdir -p root/usr/{bin,lib}
  ln -s usr/bin usr/lib root/
  for file in ./*.deb; do dpkg-deb --fsys-tarfile "$file" | tar -x --keep-directory-symlink -C root; done
}

# Copies the modules to initramfs/modules/, numbered in the order in which they load.
copy_modules() {
  local release=$1 file count=100
  depmod -b root "$release"
  # rdma_rxe asks for CRC-32 by name at run time. Newer kernels have that built in.
  modprobe -C /dev/null -d root -S "$release" --show-depends crc32_generic >load-order || true
  modprobe -C /dev/null -d root -S "$release" --show-depends --all \
    virtio_pci virtio_console 9pnet_virtio 9p dummy ib_uverbs rdma_rxe >>load-order
  grep -oP '^insmod \K.*\.ko\S*' load-order | awk '!seen[$0]++' | while read -r file; do
    case $file in
      *.xz) xz -dc "$file" ;;
      *.zst) zstd -dc "$file" ;;
      *) cat "$file" ;;
    esac >"initramfs/modules/$((count += 1)).ko"
  done
}

# build_image INIT FOLDER: works in the current folder.
build_image() {
  local release
  mkdir -p lists/partial initramfs/{bin,modules,host}
  own_apt get update || true # One unreachable source need not matter.
  release=$(kernel_release) || { echo "apt offers no kernel package" && return 1; }
  unpack_packages "$release"
  copy_modules "$release"
  cp root/bin/busybox initramfs/bin/
  install "$1" initramfs/init
  cp "root/boot/vmlinuz-$release" "$2/kernel"
  (cd initramfs && find . | cpio --quiet --create --format=newc --owner=0:0) >"$2/initramfs"
}

# guest_image SCRATCH: prints the folder of the cached image, which appears whole or not at all.
guest_image() {
  local cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvferry init image tool
  init=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/init.sh
  image=$(realpath -m "$cache")/guest-$(uname -m)-$(cat "${BASH_SOURCE[0]}" "$init" | sha256sum | head -c 12)
  echo "$image"
  [[ -d $image ]] && return

  command -v apt-get >/dev/null || cannot "no RDMA device is active, and the guest needs Debian or Ubuntu"
  for tool in depmod:kmod cpio:cpio xz:xz-utils zstd:zstd; do need "${tool%:*}" "${tool#*:}"; done
  { mkdir -p "$cache" && exec 3>"$cache/lock"; } || cannot "cannot write to $cache; set XDG_CACHE_HOME"
  flock 3
  [[ -d $image ]] && return

  echo "with-rdma: fetching a kernel for the Soft-RoCE guest, once, into $cache" >&2
  # A shell of its own, because bash ignores `set -e` inside a command whose status is tested.
  # shellcheck disable=SC2016
  PATH=$PATH:/usr/sbin LC_ALL=C bash -euo pipefail -c \
    'source "$0"; mkdir -p "$1/build" "$3.part"; cd "$1/build"; build_image "$2" "$3.part"; mv -T "$3.part" "$3"' \
    "${BASH_SOURCE[0]}" "$1" "$init" "$image" >"$1/log" 2>&1 ||
    cannot "cannot make the guest's image:"$'\n'"$(tail -n 20 "$1/log")"
  rm -rf "$1/build"
}
