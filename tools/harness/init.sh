#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: makes the host's files its root, and hands over to guest.sh. If it fails, the
# kernel panics and QEMU exits.
set -e
/bin/busybox --install -s /bin
if [ -n "${probe:-}" ]; then
  echo "the guest boots"
  poweroff -f
fi

for module in /modules/*; do insmod "$module" || echo "cannot load $module"; done
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
mkdir /host/run/job
mount -t 9p -o trans=virtio job /host/run/job
exec switch_root /host /bin/bash /run/job/guest.sh
