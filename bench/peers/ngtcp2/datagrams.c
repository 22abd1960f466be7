#include "datagrams.h"

#include <string.h>

#include "common.h"
#include "schedule.h"

#define MOST_QUEUED 1024
/* The longest short header, the AEAD tag, and the frame's type and length. */
#define OVERHEAD (1 + NGTCP2_MAX_CIDLEN + 4 + 16 + 3)

struct datagram {
	STAILQ_ENTRY(datagram) in_queue;
	size_t len;
	uint8_t data[];
};

static LIST_HEAD(, connection) fan_out;

void datagrams_join_fan_out(struct connection *connection)
{
	connection->fans_out = true;
	LIST_INSERT_HEAD(&fan_out, connection, in_fan_out);
}

static void enqueue(struct connection *connection, const uint8_t *data, size_t len)
{
	/* One that fits no packet would hold up the queue for ever. */
	if (len + OVERHEAD > ngtcp2_conn_get_path_max_tx_udp_payload_size(connection->quic) ||
	    connection->datagram_count == MOST_QUEUED)
		return;

	struct datagram *datagram = malloc(sizeof(*datagram) + len);

	if (!datagram)
		return;
	datagram->len = len;
	memcpy(datagram->data, data, len);
	STAILQ_INSERT_TAIL(&connection->datagrams, datagram, in_queue);
	connection->datagram_count++;
	schedule_turn(connection);
}

static void dequeue(struct connection *connection)
{
	struct datagram *datagram = STAILQ_FIRST(&connection->datagrams);

	STAILQ_REMOVE_HEAD(&connection->datagrams, in_queue);
	connection->datagram_count--;
	free(datagram);
}

int datagrams_on_receive(ngtcp2_conn *quic, uint32_t flags, const uint8_t *data, size_t len,
                         void *owner)
{
	struct connection *sender = owner, *member;

	if (!sender->fans_out) {
		enqueue(sender, data, len);
		return 0;
	}
	LIST_FOREACH (member, &fan_out, in_fan_out) {
		if (member != sender)
			enqueue(member, data, len);
	}
	return 0;
}

ngtcp2_ssize datagrams_write(struct connection *connection, const struct packet *packet)
{
	struct datagram *datagram = STAILQ_FIRST(&connection->datagrams);
	int is_taken = 0;
	ngtcp2_ssize len = ngtcp2_conn_write_datagram(connection->quic, packet->path, packet->info,
	                                              packet->buffer, packet->room, &is_taken,
	                                              NGTCP2_WRITE_DATAGRAM_FLAG_MORE, 0,
	                                              datagram->data, datagram->len, packet->now);
	/* The client takes no datagrams, or none so long. */
	bool is_unwanted = len == NGTCP2_ERR_INVALID_STATE || len == NGTCP2_ERR_INVALID_ARGUMENT;

	if (is_taken || is_unwanted)
		dequeue(connection);
	return is_unwanted ? NGTCP2_ERR_WRITE_MORE : len;
}

void datagrams_forget(struct connection *connection)
{
	if (connection->fans_out)
		LIST_REMOVE(connection, in_fan_out);
	while (!STAILQ_EMPTY(&connection->datagrams))
		dequeue(connection);
}
