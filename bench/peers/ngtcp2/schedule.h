/* Which connections have a turn to send, and whose timer is next. */
#pragma once

#include "connection.h"

/* Does nothing if the connection already waits for one. */
void schedule_turn(struct connection *connection);
size_t schedule_turn_count(void);
struct connection *schedule_take_turn(void);

/* Replaces the connection's timer. */
void schedule_timer(struct connection *connection, ngtcp2_tstamp time);
/* UINT64_MAX if there is none. */
ngtcp2_tstamp schedule_next_timer(void);
struct connection *schedule_take_timer(void);

void schedule_forget(struct connection *connection);
