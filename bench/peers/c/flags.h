/* The command line that the benchmark gives every peer. */
#pragma once

#include <stdbool.h>

extern struct flags {
	const char *cert, *key;
	int port, workers;
	bool datagrams;
} flags;

void parse_flags(int count, char **words);
