#!/bin/busybox sh
# Runs the suite once for each argument. Its parts are joined by `+`: first the two NICs that are the
# lab's cable, and then the suite's arguments.
. /boot.sh
. /name-nics.sh

mkdir -p /etc
echo nobody:x:65534:65534::/:/bin/false > /etc/passwd

echo "Linux $(uname -r)"
for run in "$@"; do
    QUICPATH_LAB_NICS=${run%%+*} /opt/deps/suite --include-ignored --test-threads 1 --color never \
        --nocapture $(echo "${run#*+}" | tr + ' ') | cat
done
poweroff -f
