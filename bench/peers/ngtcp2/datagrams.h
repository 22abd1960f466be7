/* DATAGRAM frames: echoed, or passed on to every other connection of the fan-out. */
#pragma once

#include "connection.h"

void datagrams_join_fan_out(struct connection *connection);
int datagrams_on_receive(ngtcp2_conn *quic, uint32_t flags, const uint8_t *data, size_t len,
                         void *connection);

/* Adds the oldest datagram that waits. Returns as perf_write does. */
ngtcp2_ssize datagrams_write(struct connection *connection, const struct packet *packet);
void datagrams_forget(struct connection *connection);
