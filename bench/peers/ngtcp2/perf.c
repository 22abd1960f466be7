#include "perf.h"

#include "common.h"

struct request {
	int64_t stream;
	/* The size of the response, which a request's first bytes give, and then what is left of
	 * it. */
	uint64_t unsent;
	enum { READING, RESPONDING, AWAITING_CREDIT, DONE } state;
	LIST_ENTRY(request) in_requests;
	TAILQ_ENTRY(request) in_responding;
};

static const uint8_t filler[MAX_UDP_PAYLOAD];

static void respond(struct connection *connection, struct request *request)
{
	request->state = RESPONDING;
	TAILQ_INSERT_TAIL(&connection->responding, request, in_responding);
}

static void discard(struct connection *connection, struct request *request)
{
	if (request->state == RESPONDING)
		TAILQ_REMOVE(&connection->responding, request, in_responding);
	LIST_REMOVE(request, in_requests);
	free(request);
}

int perf_on_open(ngtcp2_conn *quic, int64_t stream, void *owner)
{
	struct connection *connection = owner;
	struct request *request = allocate(sizeof(*request));

	request->stream = stream;
	LIST_INSERT_HEAD(&connection->requests, request, in_requests);
	return ngtcp2_conn_set_stream_user_data(quic, stream, request);
}

int perf_on_data(ngtcp2_conn *quic, uint32_t flags, int64_t stream, uint64_t offset,
                 const uint8_t *data, size_t len, void *connection, void *state)
{
	struct request *request = state;

	for (size_t at = 0; at < len && offset + at < sizeof(request->unsent); at++)
		request->unsent = request->unsent << 8 | data[at];
	ngtcp2_conn_extend_max_offset(quic, len);
	if (!(flags & NGTCP2_STREAM_DATA_FLAG_FIN))
		return ngtcp2_conn_extend_max_stream_offset(quic, stream, len);
	if (offset + len < sizeof(request->unsent))
		return ngtcp2_conn_shutdown_stream_write(quic, 0, stream, 0);
	respond(connection, request);
	return 0;
}

int perf_on_credit(ngtcp2_conn *quic, int64_t stream, uint64_t limit, void *connection, void *state)
{
	struct request *request = state;

	if (request && request->state == AWAITING_CREDIT)
		respond(connection, request);
	return 0;
}

int perf_on_close(ngtcp2_conn *quic, uint32_t flags, int64_t stream, uint64_t code,
                  void *connection, void *request)
{
	/* ngtcp2 itself makes up for a stream that it never reported as open. */
	if (request) {
		discard(connection, request);
		ngtcp2_conn_extend_max_streams_bidi(quic, 1);
	}
	return 0;
}

ngtcp2_ssize perf_write(struct connection *connection, const struct packet *packet)
{
	struct request *request = TAILQ_FIRST(&connection->responding);
	bool is_last = request->unsent <= sizeof(filler);
	/* A train goes on only after a packet of the full size. */
	uint32_t flags = is_last ? NGTCP2_WRITE_STREAM_FLAG_FIN : NGTCP2_WRITE_STREAM_FLAG_PADDING;
	ngtcp2_ssize taken = -1;
	ngtcp2_ssize len = ngtcp2_conn_write_stream(
		connection->quic, packet->path, packet->info, packet->buffer, packet->room, &taken,
		flags | NGTCP2_WRITE_STREAM_FLAG_MORE, request->stream, filler,
		is_last ? request->unsent : sizeof(filler), packet->now);

	if (len == NGTCP2_ERR_STREAM_DATA_BLOCKED) {
		request->state = AWAITING_CREDIT;
		len = NGTCP2_ERR_WRITE_MORE;
	} else if (len == NGTCP2_ERR_STREAM_SHUT_WR) {
		request->state = DONE;
		len = NGTCP2_ERR_WRITE_MORE;
	} else if (taken >= 0) {
		request->unsent -= taken;
		if (!request->unsent)
			request->state = DONE;
	}
	if (request->state != RESPONDING)
		TAILQ_REMOVE(&connection->responding, request, in_responding);
	return len;
}

void perf_forget(struct connection *connection)
{
	while (!LIST_EMPTY(&connection->requests))
		discard(connection, LIST_FIRST(&connection->requests));
}
