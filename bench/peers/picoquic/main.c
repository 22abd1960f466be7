/* A perf server on picoquic, picotls and OpenSSL, in one thread. */

#include <netinet/ip.h>
#include <stdio.h>

#include <picoquic.h>
#include <picoquic_cubic.h>

#include "clients.h"
#include "common.h"
#include "flags.h"
#include "udp.h"

#define MOST_CONNECTIONS 16384
#define IPV4_AND_UDP_HEADERS 28
/* So that the loop receives again soon. */
#define TRAINS_PER_TURN 64
#define LONGEST_WAIT_MICROS 10000000

static picoquic_quic_t *quic;

static void configure(void)
{
	picoquic_tp_t parameters = *picoquic_get_default_tp(quic);

	parameters.initial_max_stream_data_bidi_remote = STREAM_WINDOW;
	parameters.initial_max_data = CONNECTION_WINDOW;
	parameters.initial_max_stream_id_bidir = CONCURRENT_STREAMS;
	parameters.max_datagram_frame_size = flags.datagrams ? MAX_UDP_PAYLOAD : 0;
	if (picoquic_set_default_tp(quic, &parameters))
		errx(1, "picoquic refuses the transport parameters");
	picoquic_set_mtu_max(quic, MAX_UDP_PAYLOAD + IPV4_AND_UDP_HEADERS);
	picoquic_set_default_congestion_algorithm(quic, picoquic_cubic_algorithm);
	picoquic_set_alpn_select_fn_v2(quic, clients_choose_protocol);
	picoquic_set_max_half_open_retry_threshold(quic, MOST_CONNECTIONS);
	picoquic_set_packet_train_mode(quic, 1);
}

static void dispatch(struct sockaddr_in *peer, uint8_t ecn, uint8_t *packet, size_t len,
                     uint64_t now)
{
	picoquic_incoming_packet(quic, packet, len, (struct sockaddr *)peer,
	                         (struct sockaddr *)&udp_local, 0, ecn, now);
}

/* Returns whether there was one. */
static bool send_train(uint64_t now)
{
	struct sockaddr_storage peer, local;
	picoquic_connection_id_t id;
	picoquic_cnx_t *connection;
	size_t len = 0, segment_len = 0;
	int device;

	picoquic_prepare_next_packet_ex(quic, now, udp_reserve(), MAX_TRAIN, &len, &peer, &local,
	                                &device, &id, &connection, &segment_len);
	if (len > 0)
		udp_commit(&peer, IPTOS_ECN_ECT0, len, segment_len ? segment_len : len);
	return len > 0;
}

int main(int count, char **words)
{
	parse_flags(count, words);
	quic = picoquic_create(MOST_CONNECTIONS, flags.cert, flags.key, NULL, NULL,
	                       clients_on_event, NULL, NULL, NULL, NULL, picoquic_current_time(),
	                       NULL, NULL, NULL, 0);
	if (!quic)
		errx(1, "--cert and --key must be a matching pair of PEM files");
	configure();
	udp_open(flags.port);
	printf("ready backend=picoquic version=%s workers=1\n", PICOQUIC_VERSION);
	fflush(stdout);

	for (;;) {
		int64_t micros = picoquic_get_next_wake_delay(quic, picoquic_current_time(),
		                                              LONGEST_WAIT_MICROS);

		if (micros <= 0 || udp_wait(micros * 1000))
			udp_receive(dispatch, picoquic_current_time());

		uint64_t now = picoquic_current_time();

		/* A connection that has nothing to send may be ahead of one that has. */
		for (int turn = 0; turn < TRAINS_PER_TURN; turn++) {
			if (!send_train(now) && picoquic_get_next_wake_delay(quic, now, 1) > 0)
				break;
		}
		udp_flush();
	}
}
