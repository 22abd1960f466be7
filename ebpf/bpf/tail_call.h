/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * What another XDP program calls when it shares the hook, and what is attached to a held NIC. Both
 * keep a program after our process has ended, but the kernel then empties our own arrays, and these
 * pass every packet.
 */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

/* An array takes only programs that agree on "frags", so there are two. */
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} qp_next SEC(".maps"), qp_next_nofrags SEC(".maps");

SEC("xdp.frags")
int qp_call(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &qp_next, 0);
	return XDP_PASS;
}

SEC("xdp")
int qp_call_nofrags(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &qp_next_nofrags, 0);
	return XDP_PASS;
}
