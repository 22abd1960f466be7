// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * An operator's own XDP program, which shares the hook with quicpath. It drops the IPv4 sources on
 * a list, and hands all other frames on. docs/operate.md shows how to load it.
 */

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

/* quicpath puts its program into slot 0. */
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} next SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1024);
	__type(key, __be32);
	__type(value, __u8);
} blocked SEC(".maps");

/* At a jumbo MTU, make this "xdp.frags". quicpath follows suit. */
SEC("xdp")
int blocklist(struct xdp_md *ctx)
{
	const struct ethhdr *eth = (const void *)(long)ctx->data;
	const struct iphdr *ip = (const void *)(eth + 1);

	if ((const void *)(ip + 1) <= (const void *)(long)ctx->data_end &&
	    eth->h_proto == bpf_htons(ETH_P_IP)) {
		__be32 source = ip->saddr;

		if (bpf_map_lookup_elem(&blocked, &source))
			return XDP_DROP;
	}
	/* quicpath takes its own packets, and passes all others to the kernel. */
	bpf_tail_call(ctx, &next, 0);
	/* The call returns only if the slot is empty. */
	return XDP_PASS;
}

char LICENSE[] SEC("license") = "MIT OR Apache-2.0";
