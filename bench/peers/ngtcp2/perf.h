/* The server's side of the perf protocol. No payload is copied here. */
#pragma once

#include "connection.h"

int perf_on_open(ngtcp2_conn *quic, int64_t stream, void *connection);
int perf_on_data(ngtcp2_conn *quic, uint32_t flags, int64_t stream, uint64_t offset,
                 const uint8_t *data, size_t len, void *connection, void *request);
int perf_on_credit(ngtcp2_conn *quic, int64_t stream, uint64_t limit, void *connection,
                   void *request);
int perf_on_close(ngtcp2_conn *quic, uint32_t flags, int64_t stream, uint64_t code,
                  void *connection, void *request);

/* Adds a piece of the oldest response. Returns as ngtcp2 does: NGTCP2_ERR_WRITE_MORE while the
 * packet has room, and otherwise its length. */
ngtcp2_ssize perf_write(struct connection *connection, const struct packet *packet);
void perf_forget(struct connection *connection);
