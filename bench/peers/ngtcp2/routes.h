/* From a connection ID to its connection. */
#pragma once

#include "connection.h"

/* As long as quinn's. */
#define OWN_ID_LEN 8

void routes_add(struct connection *connection, const ngtcp2_cid *id);
void routes_remove(struct connection *connection, const ngtcp2_cid *id);
void routes_forget(struct connection *connection);
struct connection *routes_find(const uint8_t *id, size_t len);
