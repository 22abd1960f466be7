/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Facts about Ethernet and IP headers. Nothing here decides or counts. */
#pragma once

#include <stdbool.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "layout.h"
#include "stack.h"

#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_FRAGMENT_OFFSET 0x1fff
#define ECN_MASK 3

struct vlan_tag {
	__be16 control;
	__be16 protocol;
};

/* The words of a qp_address. */
struct address {
	__be32 words[4];
};

static __always_inline __u64 first_half(const struct address *ip)
{
	return word_of(ip->words[0], ip->words[1]);
}

static __always_inline __u64 second_half(const struct address *ip)
{
	return word_of(ip->words[2], ip->words[3]);
}

static __always_inline struct address from_ipv4(__be32 ip)
{
	return (struct address){.words = {0, 0, bpf_htonl(0xffff), ip}};
}

static __always_inline struct address from_ipv6(const struct in6_addr *ip)
{
	const __be32 *words = ip->in6_u.u6_addr32;

	return (struct address){.words = {words[0], words[1], words[2], words[3]}};
}

static __always_inline bool is_mapped(const struct address *ip)
{
	return !ip->words[0] && !ip->words[1] && ip->words[2] == bpf_htonl(0xffff);
}

static __always_inline bool is_link_local(const struct address *ip)
{
	return (ip->words[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
}

/* From the first two bytes of a header, in the order of the wire. */
static __always_inline __u8 ipv6_traffic_class(const void *ip)
{
	return bpf_ntohs(*(const __be16 *)ip) >> 4;
}

static __always_inline bool ipv4_checksum_holds(const struct iphdr *ip)
{
	const __u32 *words = (const __u32 *)ip;
	__u64 sum = (__u64)words[0] + words[1] + words[2] + words[3] + words[4];

	sum = (sum & 0xffff) + (sum >> 16);
	return (sum & 0xffff) + (sum >> 16) == 0xffff;
}

static __always_inline bool is_fragment(const struct iphdr *ip)
{
	return ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET);
}
