#!/bin/bash
# The first process of one host of the tests' cluster. It has mount, pid and cgroup namespaces of its own.
# Usage: boot.sh CONFIGURATION LOCAL_DISK HOME DAEMON [FOLDER_IN_TMP...]
set -eu
test $$ = 1
configuration=$1 disk=$2 home=$3 daemon=$4
shift 4

mount --bind "$configuration" /etc/slurm
mount --bind "$configuration/hosts" /etc/hosts
for folder in /run /dev/shm /sys/fs/cgroup /var/log /var/spool /var/tmp; do
    mount --no-mtab -t tmpfs tmpfs $folder
done
mkdir /run/munge /sys/fs/cgroup/freezer
mount -t cgroup -o freezer freezer /sys/fs/cgroup/freezer

# The host's own /tmp would hide the folders that it needs from the machine's.
for folder in "$@"; do
    mkdir -p "$disk$folder"
    mount --bind "$folder" "$disk$folder"
done
mount --rbind "$disk/tmp" /tmp

# Through FUSE, the shared folder counts as a network file system. Each host sees the others' changes at once.
bindfs --no-allow-other -o attr_timeout=0,entry_timeout=0,negative_timeout=0 "$home" "$home"

munged --force --key-file /etc/slurm/munge.key --log-file /tmp/munged.log --seed-file /run/munge/seed
$daemon -D &

# While it waits, the shell also collects orphans. The host ends when the tests close its input.
read -r || true
