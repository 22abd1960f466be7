#include "flags.h"

#include <getopt.h>
#include <stdint.h>

#include "common.h"

#define USAGE "give --cert FILE --key FILE --port N --workers 1 [--datagrams]"

struct flags flags;

void parse_flags(int count, char **words)
{
	static const struct option options[] = {
		{"cert", required_argument, NULL, 'c'}, {"key", required_argument, NULL, 'k'},
		{"port", required_argument, NULL, 'p'}, {"workers", required_argument, NULL, 'w'},
		{"datagrams", no_argument, NULL, 'd'},  {0},
	};
	int option;

	while ((option = getopt_long(count, words, "", options, NULL)) != -1) {
		if (option == 'c')
			flags.cert = optarg;
		else if (option == 'k')
			flags.key = optarg;
		else if (option == 'p')
			flags.port = atoi(optarg);
		else if (option == 'w')
			flags.workers = atoi(optarg);
		else if (option == 'd')
			flags.datagrams = true;
		else
			errx(1, USAGE);
	}
	if (!flags.cert || !flags.key || flags.port < 1 || flags.port > UINT16_MAX ||
	    flags.workers != 1 || optind < count)
		errx(1, USAGE);
}
