#!/bin/busybox sh
# Runs the tests that the arguments name, with the two NICs as the lab's cable.
. /boot.sh
. /name-nics.sh

mkdir -p /etc
echo nobody:x:65534:65534::/:/bin/false > /etc/passwd

echo "Linux $(uname -r)"
QUICPATH_LAB_NICS=nic0,nic1 /opt/deps/suite --include-ignored --test-threads 1 --color never --nocapture "$@" | cat
poweroff -f
