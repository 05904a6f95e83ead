# shellcheck shell=bash
# Process 1 of the guest, on the host's files: sets up Soft-RoCE, runs the job and powers off.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/home TMPDIR=/run/tmp LANG=C.UTF-8

mount_folders() {
  local folders index
  mkdir -m 1777 /dev/shm "$TMPDIR"
  mkdir "$HOME"
  mount -t tmpfs tmpfs /dev/shm
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  ln -s /proc/self/fd /dev/fd
  ln -s fd/0 /dev/stdin
  ln -s fd/1 /dev/stdout
  ln -s fd/2 /dev/stderr
  mapfile -d '' folders </run/job/writable
  for index in "${!folders[@]}"; do
    mount --mkdir -t 9p -o trans=virtio,msize=512000 "writable$index" "${folders[index]}"
  done
}

add_device() {
  ip link set lo up
  # A range kept for documentation, on an interface that leads nowhere. 4,200 bytes fit RoCE's largest MTU.
  ip address add 192.0.2.1/24 dev dummy0
  ip link set dummy0 mtu 4200 up
  rdma link add rxe0 type rxe netdev dummy0
  chmod a+rw /dev/infiniband/uverbs*
}

# relay NAME: a serial port can be opened only once, so the command gets a pipe that leads to it.
relay() {
  local port
  port=$(grep -lx "$1" /sys/class/virtio-ports/*/name)
  mkfifo "/run/$1"
  cat "/run/$1" >"/dev/$(basename "$(dirname "$port")")" &
}

mount_folders
add_device
relay stdout
relay stderr
ulimit -l unlimited
ulimit -n 65536

mkdir /sys/fs/cgroup/job
status=0
(echo 0 >/sys/fs/cgroup/job/cgroup.procs && exec bash /run/job/command) \
  </dev/null >/run/stdout 2>/run/stderr || status=$?
echo 1 >/sys/fs/cgroup/job/cgroup.kill # What the command left running would hold the pipes open.
wait
echo "$status" >/run/job/status
echo o >/proc/sysrq-trigger
sleep infinity
