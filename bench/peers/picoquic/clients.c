#include "clients.h"

#include <stdbool.h>
#include <string.h>
#include <sys/queue.h>

#include "common.h"

struct request {
	/* The size of the response, which a request's first bytes give, and then what is left. */
	uint64_t unsent;
	size_t size_bytes_read;
	LIST_ENTRY(request) in_requests;
};

struct client {
	picoquic_cnx_t *connection;
	LIST_HEAD(, request) requests;
	bool fans_out;
	LIST_ENTRY(client) in_fan_out;
};

static LIST_HEAD(, client) fan_out;

static bool is_named(picoquic_iovec_t protocol, const char *name)
{
	return protocol.len == strlen(name) && !memcmp(protocol.base, name, protocol.len);
}

size_t clients_choose_protocol(picoquic_quic_t *quic, picoquic_iovec_t *offered, size_t count)
{
	size_t at = 0;

	while (at < count && !is_named(offered[at], "perf") && !is_named(offered[at], FAN_OUT))
		at++;
	return at;
}

static struct client *welcome(picoquic_cnx_t *connection)
{
	struct client *client = allocate(sizeof(*client));
	const char *protocol = picoquic_tls_get_negotiated_alpn(connection);

	client->connection = connection;
	client->fans_out = protocol && !strcmp(protocol, FAN_OUT);
	if (client->fans_out)
		LIST_INSERT_HEAD(&fan_out, client, in_fan_out);
	picoquic_set_callback(connection, clients_on_event, client);
	return client;
}

static void discard(struct request *request)
{
	LIST_REMOVE(request, in_requests);
	free(request);
}

static void forget(struct client *client)
{
	picoquic_set_callback(client->connection, NULL, NULL);
	if (client->fans_out)
		LIST_REMOVE(client, in_fan_out);
	while (!LIST_EMPTY(&client->requests))
		discard(LIST_FIRST(&client->requests));
	free(client);
}

static int read_request(struct client *client, uint64_t stream, struct request *request,
                        const uint8_t *data, size_t len, bool is_whole)
{
	if (!request) {
		request = allocate(sizeof(*request));
		LIST_INSERT_HEAD(&client->requests, request, in_requests);
		picoquic_set_app_stream_ctx(client->connection, stream, request);
	}
	for (; len > 0 && request->size_bytes_read < sizeof(request->unsent); len--) {
		request->unsent = request->unsent << 8 | *data++;
		request->size_bytes_read++;
	}
	return is_whole ? picoquic_mark_active_stream(client->connection, stream, 1, request) : 0;
}

static int respond(struct request *request, void *packet, size_t room)
{
	size_t len = request->unsent < room ? request->unsent : room;
	bool is_last = len == request->unsent;
	uint8_t *buffer = picoquic_provide_stream_data_buffer(packet, len, is_last, !is_last);

	if (!buffer)
		return -1;
	memset(buffer, 0, len);
	request->unsent -= len;
	return 0;
}

/* One that picoquic refuses is lost, as any datagram may be. */
static void pass_on(struct client *sender, const uint8_t *datagram, size_t len)
{
	struct client *member;

	if (!sender->fans_out) {
		picoquic_queue_datagram_frame(sender->connection, len, datagram);
		return;
	}
	LIST_FOREACH (member, &fan_out, in_fan_out) {
		if (member != sender)
			picoquic_queue_datagram_frame(member->connection, len, datagram);
	}
}

int clients_on_event(picoquic_cnx_t *connection, uint64_t stream, uint8_t *data, size_t len,
                     picoquic_call_back_event_t event, void *known, void *request)
{
	struct client *client = known ? known : welcome(connection);

	switch (event) {
	case picoquic_callback_stream_data:
	case picoquic_callback_stream_fin:
		return read_request(client, stream, request, data, len,
		                    event == picoquic_callback_stream_fin);
	case picoquic_callback_prepare_to_send:
		return respond(request, data, len);
	case picoquic_callback_stream_released:
		discard(request);
		return 0;
	case picoquic_callback_datagram:
		pass_on(client, data, len);
		return 0;
	case picoquic_callback_stateless_reset:
	case picoquic_callback_close:
	case picoquic_callback_application_close:
		forget(client);
		return 0;
	default:
		return 0;
	}
}
