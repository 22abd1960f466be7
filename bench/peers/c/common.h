/* What all parts of the servers in C share. */
#pragma once

#include <err.h>
#include <stdlib.h>

/* What fits a 1,500-byte MTU over IPv6, and what the benchmark's client takes. */
#define MAX_UDP_PAYLOAD 1452
#define STREAM_WINDOW 1250000
#define CONNECTION_WINDOW (1 << 30)
#define CONCURRENT_STREAMS 100
#define FAN_OUT "quicpath-fanout"

static inline void *allocate(size_t len)
{
	void *memory = calloc(1, len);

	if (!memory)
		errx(1, "out of memory");
	return memory;
}
