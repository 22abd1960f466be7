// SPDX-License-Identifier: MIT OR Apache-2.0
/* Gives IPv4 datagrams for one UDP port to the AF_XDP socket of their queue. */

#include <asm/byteorder.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/udp.h>

#define SEC(name) __attribute__((section(name), used))
#define FRAGMENT_BITS 0x3fff

/* Spelled out, so that the build needs no libbpf. The loader sets the number of entries. */
struct {
	int (*type)[BPF_MAP_TYPE_XSKMAP];
	int (*max_entries)[1];
	__u32 *key;
	__u32 *value;
} sockets SEC(".maps");

static long (*const redirect_map)(void *map, __u64 key,
                                  __u64 flags) = (void *)BPF_FUNC_redirect_map;

/* In network byte order. The loader sets it. */
volatile const __be16 port;

SEC("xdp")
int redirect(struct xdp_md *frame)
{
	const struct ethhdr *ethernet = (void *)(long)frame->data;
	const struct iphdr *ip = (void *)(ethernet + 1);
	const struct udphdr *udp = (void *)(ip + 1);

	if ((void *)(udp + 1) > (void *)(long)frame->data_end)
		return XDP_PASS;
	if (ethernet->h_proto != __constant_htons(ETH_P_IP) || ip->ihl != sizeof(*ip) / 4)
		return XDP_PASS;
	if (ip->protocol != IPPROTO_UDP || (ip->frag_off & __constant_htons(FRAGMENT_BITS)))
		return XDP_PASS;
	if (udp->dest != port)
		return XDP_PASS;
	return redirect_map(&sockets, frame->rx_queue_index, XDP_PASS);
}

char LICENSE[] SEC("license") = "MIT OR Apache-2.0";
