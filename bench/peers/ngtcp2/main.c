/* A perf server on ngtcp2 and OpenSSL, in one thread. */

#include <stdio.h>
#include <time.h>

#include "common.h"
#include "flags.h"
#include "routes.h"
#include "schedule.h"
#include "udp.h"

static ngtcp2_tstamp read_clock(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * NGTCP2_SECONDS + time.tv_nsec;
}

static void dispatch(struct sockaddr_in *peer, uint8_t ecn, uint8_t *packet, size_t len,
                     ngtcp2_tstamp now)
{
	ngtcp2_path path = {
		.local = {(struct sockaddr *)&udp_local, sizeof(udp_local)},
		.remote = {(struct sockaddr *)peer, sizeof(*peer)},
	};
	ngtcp2_version_cid header;

	if (ngtcp2_pkt_decode_version_cid(&header, packet, len, OWN_ID_LEN))
		return;

	struct connection *connection = routes_find(header.dcid, header.dcidlen);

	if (!connection)
		connection = connection_accept(&path, packet, len, flags.datagrams, now);
	if (connection)
		connection_receive(connection, &path, &(ngtcp2_pkt_info){ecn}, packet, len, now);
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
