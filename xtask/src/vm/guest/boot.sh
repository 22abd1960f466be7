# Sourced by both kinds of process 1.
/bin/busybox --install -s /bin
export PATH=/opt:/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
# aya parses the kernel's BTF if it finds it. Our programs need none, and emulated it takes seconds.
mount -t tmpfs nothing /sys/kernel/btf
for module in /modules/*; do
    insmod "$module"
done
