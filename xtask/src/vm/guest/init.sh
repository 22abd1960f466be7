#!/bin/busybox sh
# The appliance. The kernel passes NAME=VALUE words of its command line in the environment, and the
# words after -- as arguments, which are flags of `quicpath serve`.
. /boot.sh
set -e
trap 'poweroff -f' EXIT

ip link set lo up
ip link set eth0 up
for one in $(echo "${address:?give address=IP/PREFIX on the kernel command line}" | tr , ' '); do
    ip address add "$one" dev eth0
done
for one in $(echo "$gateway" | tr , ' '); do
    ip route add default via "$one"
done
exec quicpath serve --appliance --iface eth0 "$@"
