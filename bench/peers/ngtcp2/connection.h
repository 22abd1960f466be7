/* One connection. It is accepted, then receives, expires and sends in any order, and frees itself
 * in whichever of those three it ends. */
#pragma once

#include <sys/queue.h>

#include "tls.h"

struct connection {
	ngtcp2_conn *quic;
	ngtcp2_crypto_ossl_ctx *tls;
	ngtcp2_crypto_conn_ref as_tls_owner;

	/* routes.c */
	LIST_HEAD(, route) routes;

	/* schedule.c */
	bool awaits_turn;
	TAILQ_ENTRY(connection) in_turns;
	/* 0 without a timer. */
	size_t heap_position;

	/* perf.c */
	LIST_HEAD(, request) requests;
	TAILQ_HEAD(, request) responding;

	/* datagrams.c */
	bool fans_out;
	LIST_ENTRY(connection) in_fan_out;
	STAILQ_HEAD(, datagram) datagrams;
	size_t datagram_count;
};

/* Returns NULL unless the packet can start a connection. It has yet to be received. */
struct connection *connection_accept(const ngtcp2_path *path, const uint8_t *packet, size_t len,
                                     bool with_datagrams, ngtcp2_tstamp now);
void connection_receive(struct connection *connection, const ngtcp2_path *path,
                        const ngtcp2_pkt_info *info, const uint8_t *packet, size_t len,
                        ngtcp2_tstamp now);
void connection_expire(struct connection *connection, ngtcp2_tstamp now);
/* Sends at most one train, and asks for another turn if there is more. */
void connection_send(struct connection *connection, ngtcp2_tstamp now);

/* The packet that ngtcp2 is filling. Each call that adds to it must pass the same values. */
struct packet {
	ngtcp2_path *path;
	ngtcp2_pkt_info *info;
	uint8_t *buffer;
	size_t room;
	ngtcp2_tstamp now;
};
