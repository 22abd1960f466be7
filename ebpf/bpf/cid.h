/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* From the first bytes of a QUIC packet to a worker. The twin of `cid.rs` in the library. */
#pragma once

#include <stdbool.h>

#include "layout.h"
#include "siphash.h"

/* RFC 8999: the only parts of a header that are the same in every version of QUIC. */
#define QUIC_LONG_HEADER 0x80
#define QUIC_LONG_ID_LEN_AT 5
#define QUIC_LONG_ID_AT 6
#define QUIC_SHORT_ID_AT 1

/* Every packet that a server can act on is longer than this. */
#define QUIC_HEAD_LEN (QUIC_LONG_ID_AT + QP_CID_LEN)

enum claim_kind {
	/* The ID is ours, and `value` is its worker. */
	CLAIM_WORKER,
	/* In these two, `value` is a keyed hash of the ID. */
	CLAIM_FIRST_PACKET,
	CLAIM_UNKNOWN_ID,
	CLAIM_NO_ID,
};

struct claim {
	enum claim_kind kind;
	__u32 value;
};

/* Byte by byte, because an ID is not aligned. */
static __always_inline __u32 load_le32(const __u8 *at)
{
	return at[0] | at[1] << 8 | at[2] << 16 | (__u32)at[3] << 24;
}

static __always_inline __u64 load_le64(const __u8 *at)
{
	return load_le32(at) | (__u64)load_le32(at + 4) << 32;
}

struct id {
	__u64 prefix;
	__u32 tag;
};

static __always_inline struct id load_id(const __u8 *at)
{
	struct id id = {load_le64(at), load_le32(at + QP_CID_PREFIX_LEN)};

	/* Keeps the compiler from merging two calls into one with a variable offset, which
	 * Linux 6.1 refuses without CAP_PERFMON. */
	barrier_var(id.prefix);
	barrier_var(id.tag);
	return id;
}

/* `head` has QUIC_HEAD_LEN bytes. The fixed bit is not checked: it may be greased (RFC 9287). */
static __always_inline struct claim read_claim(const struct qp_config *config, const __u8 *head)
{
	bool is_long = head[0] & QUIC_LONG_HEADER;
	__u8 id_len = is_long ? head[QUIC_LONG_ID_LEN_AT] : QP_CID_LEN;
	struct id id = is_long ? load_id(head + QUIC_LONG_ID_AT) : load_id(head + QUIC_SHORT_ID_AT);

	/* A client's first ID has at least eight bytes (RFC 9000 section 7.2). */
	if (id_len < QP_CID_PREFIX_LEN)
		return (struct claim){CLAIM_NO_ID, 0};

	__u64 hash = siphash_word(config->cid_key, id.prefix);
	__u32 lane = id.tag ^ (__u32)hash;

	if (id_len == QP_CID_LEN && lane < config->lanes)
		return (struct claim){CLAIM_WORKER, lane % config->workers};
	return (struct claim){is_long ? CLAIM_FIRST_PACKET : CLAIM_UNKNOWN_ID, hash >> 32};
}
