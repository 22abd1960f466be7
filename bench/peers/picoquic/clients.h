/* What the server does for its clients: perf requests, and DATAGRAM frames. */
#pragma once

#include <picoquic.h>

size_t clients_choose_protocol(picoquic_quic_t *quic, picoquic_iovec_t *offered, size_t count);

int clients_on_event(picoquic_cnx_t *connection, uint64_t stream, uint8_t *data, size_t len,
                     picoquic_call_back_event_t event, void *client, void *request);
