# Sourced by both kinds of process 1.
/bin/busybox --install -s /bin
export PATH=/opt:/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /modules/*; do
    insmod "$module"
done
