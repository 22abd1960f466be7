/* The one socket: recvmmsg with GRO, and sendmmsg with GSO. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The longest run of datagrams that GSO takes in one message. */
#define MAX_TRAIN 65507

typedef void udp_handler(struct sockaddr_in *peer, uint8_t ecn, uint8_t *data, size_t len,
                         uint64_t now);

extern struct sockaddr_in udp_local;

void udp_open(uint16_t port);

/* Returns whether something has arrived. UINT64_MAX waits for ever. */
bool udp_wait(uint64_t nanos);

/* Hands over each datagram of one batch, without waiting. */
void udp_receive(udp_handler *handle, uint64_t now);

/* Write up to MAX_TRAIN bytes where udp_reserve points, then commit them. They leave with the next
 * flush. */
uint8_t *udp_reserve(void);
void udp_commit(const void *peer, uint8_t ecn, size_t len, size_t segment_len);
void udp_flush(void);
