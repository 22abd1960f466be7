#!/bin/busybox sh
# Runs the tests that the arguments name, with the two NICs as the lab's cable.
. /boot.sh
ip link set eth0 name nic0
ip link set eth1 name nic1

echo "Linux $(uname -r)"
QUICPATH_LAB_NICS=nic0,nic1 /opt/deps/suite --include-ignored --test-threads 1 --color never --nocapture "$@" | cat
poweroff -f
