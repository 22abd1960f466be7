#!/bin/busybox sh
# Runs the tests that the arguments name, with the two NICs as the lab's cable.
. /boot.sh
for nic in eth0 eth1; do
    # With this on, QEMU's igb loses GSO trains, those of a plain socket too.
    if [ -e /sys/class/net/$nic/device/driver/module/drivers/pci:igb ]; then
        /opt/ethtool -K $nic tx-udp-segmentation off
    fi
    # The kernel's names follow the order in which the drivers were loaded.
    address=$(cat /sys/class/net/$nic/address)
    ip link set $nic name "nic${address##*:0}"
done

mkdir -p /etc
echo nobody:x:65534:65534::/:/bin/false > /etc/passwd

echo "Linux $(uname -r)"
QUICPATH_LAB_NICS=nic0,nic1 /opt/deps/suite --include-ignored --test-threads 1 --color never --nocapture "$@" | cat
poweroff -f
