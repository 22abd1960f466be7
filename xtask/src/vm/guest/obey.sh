#!/bin/busybox sh
# Runs each line that comes by the console.
. /boot.sh
stty -echo
. /name-nics.sh
ip link set lo up

echo "obeying on Linux $(uname -r)"
while read -r line; do
    eval "$line"
done
