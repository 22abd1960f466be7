/* The one socket: recvmmsg with GRO, and sendmmsg with GSO. */
#pragma once

#include <stdbool.h>

#include <ngtcp2/ngtcp2.h>

/* The longest run of datagrams that GSO takes in one message. */
#define MAX_TRAIN 65507

typedef void udp_handler(const ngtcp2_path *path, const ngtcp2_pkt_info *info, const uint8_t *data,
                         size_t len, ngtcp2_tstamp now);

void udp_open(uint16_t port);

/* Returns whether something has arrived. UINT64_MAX waits for ever. */
bool udp_wait(ngtcp2_duration timeout);

/* Hands over each datagram of one batch, without waiting. */
void udp_receive(udp_handler *handle, ngtcp2_tstamp now);

/* Write up to MAX_TRAIN bytes where udp_reserve points, then commit them. They leave with the next
 * flush. */
uint8_t *udp_reserve(void);
void udp_commit(const ngtcp2_path *path, const ngtcp2_pkt_info *info, size_t len,
                size_t segment_len);
void udp_flush(void);
