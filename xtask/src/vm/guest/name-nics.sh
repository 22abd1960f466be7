# Calls the NICs nic0, nic1 and so on, in the order of their addresses.
for nic in $(cd /sys/class/net; echo eth*); do
    # With this on, QEMU's igb loses GSO trains, those of a plain socket too.
    if [ -e /sys/class/net/$nic/device/driver/module/drivers/pci:igb ]; then
        /opt/ethtool -K $nic tx-udp-segmentation off
    fi
    # The kernel's names follow the order in which the drivers were loaded.
    address=$(cat /sys/class/net/$nic/address)
    ip link set $nic name "nic${address##*:0}"
done
