/* A perf server on ngtcp2 and OpenSSL, in one thread. */

#include <getopt.h>
#include <stdio.h>
#include <time.h>

#include "common.h"
#include "routes.h"
#include "schedule.h"
#include "udp.h"

#define USAGE "give --cert FILE --key FILE --port N --workers 1 [--datagrams]"

static struct {
	const char *cert, *key;
	int port, workers;
	bool datagrams;
} flags;

static void parse_flags(int count, char **words)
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

static ngtcp2_tstamp read_clock(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * NGTCP2_SECONDS + time.tv_nsec;
}

static void dispatch(const ngtcp2_path *path, const ngtcp2_pkt_info *info, const uint8_t *packet,
                     size_t len, ngtcp2_tstamp now)
{
	ngtcp2_version_cid header;

	if (ngtcp2_pkt_decode_version_cid(&header, packet, len, OWN_ID_LEN))
		return;

	struct connection *connection = routes_find(header.dcid, header.dcidlen);

	if (!connection)
		connection = connection_accept(path, packet, len, flags.datagrams, now);
	if (connection)
		connection_receive(connection, path, info, packet, len, now);
}

/* Sleeps only if there is nothing to do. Returns whether packets may have arrived. */
static bool wait_for_work(void)
{
	ngtcp2_tstamp timer = schedule_next_timer(), now = read_clock();

	if (schedule_turn_count() || timer <= now)
		return true;
	return udp_wait(timer == UINT64_MAX ? UINT64_MAX : timer - now);
}

int main(int count, char **words)
{
	parse_flags(count, words);
	tls_load(flags.cert, flags.key);
	udp_open(flags.port);
	printf("ready backend=ngtcp2 version=%s workers=1 openssl=%s\n",
	       ngtcp2_version(0)->version_str, OpenSSL_version(OPENSSL_VERSION_STRING));
	fflush(stdout);

	for (;;) {
		if (wait_for_work())
			udp_receive(dispatch, read_clock());

		ngtcp2_tstamp now = read_clock();

		while (schedule_next_timer() <= now)
			connection_expire(schedule_take_timer(), now);
		for (size_t turns = schedule_turn_count(); turns > 0; turns--)
			connection_send(schedule_take_turn(), now);
		udp_flush();
	}
}
