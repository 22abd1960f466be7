// Preloaded into a program, this has every NIC answer `ethtool -i` with the driver that
// POSED_DRIVER names. The program then treats a real NIC by another driver's rules.

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int fd, unsigned long request, ...)
{
	va_list arguments;
	va_start(arguments, request);
	struct ifreq *argument = va_arg(arguments, struct ifreq *);
	va_end(arguments);

	int result = syscall(SYS_ioctl, fd, request, argument);
	const char *driver = getenv("POSED_DRIVER");
	if (result == 0 && request == SIOCETHTOOL && driver) {
		struct ethtool_drvinfo *reply = (void *)argument->ifr_data;
		if (reply->cmd == ETHTOOL_GDRVINFO)
			snprintf(reply->driver, sizeof reply->driver, "%s", driver);
	}
	return result;
}
