#include "udp.h"

#include <netinet/ip.h>
#include <netinet/udp.h>
#include <poll.h>
#include <stdalign.h>
#include <string.h>

#include "common.h"

#define BATCH 64
#define SOCKET_BUFFER (4 << 20)
/* Small enough to be in the cache still when the kernel copies it. */
#define SEND_BUFFER (4 * MAX_TRAIN)

/* What a message's header points to. The control messages are the ECN bits and the segment size. */
struct envelope {
	struct sockaddr_in peer;
	struct iovec payload;
	alignas(struct cmsghdr) uint8_t control[2 * CMSG_SPACE(sizeof(int))];
};

static int fd;
struct sockaddr_in udp_local;

static struct {
	struct mmsghdr messages[BATCH];
	struct envelope envelopes[BATCH];
	uint8_t buffers[BATCH][1 << 16];
} in;

static struct {
	struct mmsghdr messages[BATCH];
	struct envelope envelopes[BATCH];
	uint8_t buffer[SEND_BUFFER];
	size_t count, len;
} out;

static void set_option(int level, int name, int value, const char *purpose)
{
	if (setsockopt(fd, level, name, &value, sizeof(value)))
		err(1, "cannot %s", purpose);
}

static struct msghdr header_of(struct envelope *envelope, size_t control_len)
{
	return (struct msghdr){
		.msg_name = &envelope->peer,
		.msg_namelen = sizeof(envelope->peer),
		.msg_iov = &envelope->payload,
		.msg_iovlen = 1,
		.msg_control = envelope->control,
		.msg_controllen = control_len,
	};
}

static void prepare_to_receive(size_t slot)
{
	struct envelope *envelope = &in.envelopes[slot];

	envelope->payload = (struct iovec){in.buffers[slot], sizeof(in.buffers[slot])};
	in.messages[slot].msg_hdr = header_of(envelope, sizeof(envelope->control));
}

void udp_open(uint16_t port)
{
	fd = socket(AF_INET, SOCK_DGRAM, 0);
	if (fd < 0)
		err(1, "cannot open a socket");
	set_option(SOL_SOCKET, SO_RCVBUFFORCE, SOCKET_BUFFER, "enlarge a buffer, which takes root");
	set_option(SOL_SOCKET, SO_SNDBUFFORCE, SOCKET_BUFFER, "enlarge a buffer, which takes root");
	set_option(SOL_UDP, UDP_GRO, 1, "turn GRO on");
	set_option(SOL_IP, IP_RECVTOS, 1, "ask for the ECN bits");
	set_option(SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE, "forbid fragments");
	udp_local = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
	if (bind(fd, (struct sockaddr *)&udp_local, sizeof(udp_local)))
		err(1, "cannot bind UDP port %u", port);
	for (size_t slot = 0; slot < BATCH; slot++)
		prepare_to_receive(slot);
}

bool udp_wait(uint64_t nanos)
{
	struct pollfd readable = {.fd = fd, .events = POLLIN};
	struct timespec time = {nanos / 1000000000, nanos % 1000000000};

	return ppoll(&readable, 1, nanos == UINT64_MAX ? NULL : &time, NULL) > 0;
}

static void split(struct mmsghdr *message, udp_handler *handle, uint64_t now)
{
	struct msghdr *header = &message->msg_hdr;
	uint8_t *data = header->msg_iov->iov_base, ecn = 0;
	int left = message->msg_len, segment_len = left;

	for (struct cmsghdr *item = CMSG_FIRSTHDR(header); item; item = CMSG_NXTHDR(header, item)) {
		if (item->cmsg_level == SOL_UDP && item->cmsg_type == UDP_GRO)
			memcpy(&segment_len, CMSG_DATA(item), sizeof(segment_len));
		else if (item->cmsg_level == SOL_IP && item->cmsg_type == IP_TOS)
			ecn = IPTOS_ECN(*CMSG_DATA(item));
	}
	for (; left > 0; left -= segment_len, data += segment_len)
		handle(header->msg_name, ecn, data, left < segment_len ? left : segment_len, now);
}

void udp_receive(udp_handler *handle, uint64_t now)
{
	int count = recvmmsg(fd, in.messages, BATCH, MSG_DONTWAIT, NULL);

	for (int slot = 0; slot < count; slot++) {
		split(&in.messages[slot], handle, now);
		prepare_to_receive(slot);
	}
}

uint8_t *udp_reserve(void)
{
	if (out.count == BATCH || out.len + MAX_TRAIN > SEND_BUFFER)
		udp_flush();
	return out.buffer + out.len;
}

static void add_control(struct msghdr *header, int level, int type, const void *value, size_t len)
{
	struct cmsghdr *item = (void *)((uint8_t *)header->msg_control + header->msg_controllen);

	*item = (struct cmsghdr){.cmsg_len = CMSG_LEN(len), .cmsg_level = level, .cmsg_type = type};
	memcpy(CMSG_DATA(item), value, len);
	header->msg_controllen += CMSG_SPACE(len);
}

void udp_commit(const void *peer, uint8_t ecn, size_t len, size_t segment_len)
{
	struct envelope *envelope = &out.envelopes[out.count];
	struct msghdr *header = &out.messages[out.count].msg_hdr;

	memcpy(&envelope->peer, peer, sizeof(envelope->peer));
	envelope->payload = (struct iovec){out.buffer + out.len, len};
	*header = header_of(envelope, 0);
	if (ecn)
		add_control(header, SOL_IP, IP_TOS, &(int){ecn}, sizeof(int));
	if (len > segment_len)
		add_control(header, SOL_UDP, UDP_SEGMENT, &(uint16_t){segment_len},
		            sizeof(uint16_t));
	out.count++;
	out.len += len;
}

void udp_flush(void)
{
	for (size_t done = 0; done < out.count;) {
		int sent = sendmmsg(fd, out.messages + done, out.count - done, 0);

		/* To QUIC, a message that the kernel refuses is lost like any other. */
		done += sent > 0 ? sent : 1;
	}
	out.count = out.len = 0;
}
