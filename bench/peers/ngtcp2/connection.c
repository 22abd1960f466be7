#include "connection.h"

#include "common.h"
#include "datagrams.h"
#include "perf.h"
#include "routes.h"
#include "schedule.h"
#include "udp.h"

#define IDLE_TIMEOUT (30 * NGTCP2_SECONDS)
/* After each packet, ngtcp2 asks to be woken within microseconds for its pacer. With nothing left
 * to send that is wasted, so the timer is then as coarse as tokio's. */
#define SHORTEST_REST NGTCP2_MILLISECONDS

static ngtcp2_conn *quic_of(ngtcp2_crypto_conn_ref *owner)
{
	return ((struct connection *)owner->user_data)->quic;
}

static void on_random(uint8_t *bytes, size_t len, const ngtcp2_rand_ctx *unused)
{
	tls_random(bytes, len);
}

static int on_new_id(ngtcp2_conn *quic, ngtcp2_cid *id, ngtcp2_stateless_reset_token *token,
                     size_t len, void *connection)
{
	id->datalen = len;
	tls_random(id->data, len);
	tls_random(token->data, sizeof(token->data));
	routes_add(connection, id);
	return 0;
}

static int on_retired_id(ngtcp2_conn *quic, const ngtcp2_cid *id, void *connection)
{
	routes_remove(connection, id);
	return 0;
}

static int on_handshake_completed(ngtcp2_conn *quic, void *owner)
{
	struct connection *connection = owner;

	if (tls_chose_fan_out(connection->tls))
		datagrams_join_fan_out(connection);
	return 0;
}

static const ngtcp2_callbacks callbacks = {
	.recv_client_initial = ngtcp2_crypto_recv_client_initial_cb,
	.recv_crypto_data = ngtcp2_crypto_recv_crypto_data_cb,
	.encrypt = ngtcp2_crypto_encrypt_cb,
	.decrypt = ngtcp2_crypto_decrypt_cb,
	.hp_mask = ngtcp2_crypto_hp_mask_cb,
	.update_key = ngtcp2_crypto_update_key_cb,
	.delete_crypto_aead_ctx = ngtcp2_crypto_delete_crypto_aead_ctx_cb,
	.delete_crypto_cipher_ctx = ngtcp2_crypto_delete_crypto_cipher_ctx_cb,
	.get_path_challenge_data2 = ngtcp2_crypto_get_path_challenge_data2_cb,
	.version_negotiation = ngtcp2_crypto_version_negotiation_cb,
	.rand = on_random,
	.get_new_connection_id2 = on_new_id,
	.remove_connection_id = on_retired_id,
	.handshake_completed = on_handshake_completed,
	.stream_open = perf_on_open,
	.recv_stream_data = perf_on_data,
	.extend_max_stream_data = perf_on_credit,
	.stream_close = perf_on_close,
	.recv_datagram = datagrams_on_receive,
};

static ngtcp2_settings settings_at(ngtcp2_tstamp now)
{
	static const uint16_t probes[] = {MAX_UDP_PAYLOAD};
	ngtcp2_settings settings;

	ngtcp2_settings_default(&settings);
	settings.initial_ts = now;
	settings.cc_algo = NGTCP2_CC_ALGO_CUBIC;
	/* An ACK then leaves with the reply, not in a packet of its own. A batch still gets one. */
	settings.ack_thresh = 1;
	settings.handshake_timeout = IDLE_TIMEOUT;
	settings.max_tx_udp_payload_size = MAX_UDP_PAYLOAD;
	/* Its own probes stop short of that size. */
	settings.pmtud_probes = probes;
	settings.pmtud_probeslen = 1;
	return settings;
}

static ngtcp2_transport_params parameters_for(const ngtcp2_pkt_hd *first, bool with_datagrams)
{
	ngtcp2_transport_params parameters;

	ngtcp2_transport_params_default(&parameters);
	parameters.original_dcid = first->dcid;
	parameters.original_dcid_present = 1;
	parameters.initial_max_stream_data_bidi_remote = STREAM_WINDOW;
	parameters.initial_max_data = CONNECTION_WINDOW;
	parameters.initial_max_streams_bidi = CONCURRENT_STREAMS;
	parameters.max_idle_timeout = IDLE_TIMEOUT;
	parameters.max_datagram_frame_size = with_datagrams ? MAX_UDP_PAYLOAD : 0;
	return parameters;
}

struct connection *connection_accept(const ngtcp2_path *path, const uint8_t *packet, size_t len,
                                     bool with_datagrams, ngtcp2_tstamp now)
{
	ngtcp2_pkt_hd first;

	if (ngtcp2_accept(&first, packet, len))
		return NULL;

	struct connection *connection = allocate(sizeof(*connection));
	ngtcp2_settings settings = settings_at(now);
	ngtcp2_transport_params parameters = parameters_for(&first, with_datagrams);
	ngtcp2_cid id = {.datalen = OWN_ID_LEN};

	tls_random(id.data, id.datalen);
	if (ngtcp2_conn_server_new(&connection->quic, &first.scid, &id, path, first.version,
	                           &callbacks, &settings, &parameters, NULL, connection)) {
		free(connection);
		return NULL;
	}
	TAILQ_INIT(&connection->responding);
	STAILQ_INIT(&connection->datagrams);
	connection->as_tls_owner = (ngtcp2_crypto_conn_ref){quic_of, connection};
	connection->tls = tls_accept(&connection->as_tls_owner);
	ngtcp2_conn_set_tls_native_handle(connection->quic, connection->tls);
	routes_add(connection, &first.dcid);
	routes_add(connection, &id);
	return connection;
}

static void send_close(struct connection *connection, int error, ngtcp2_tstamp now)
{
	ngtcp2_path_storage route;
	ngtcp2_pkt_info info = {0};
	ngtcp2_ccerr reason;

	ngtcp2_path_storage_zero(&route);
	ngtcp2_ccerr_default(&reason);
	if (error == NGTCP2_ERR_CRYPTO)
		ngtcp2_ccerr_set_tls_alert(&reason, ngtcp2_conn_get_tls_alert(connection->quic),
		                           NULL, 0);
	else
		ngtcp2_ccerr_set_liberr(&reason, error, NULL, 0);

	ngtcp2_ssize len = ngtcp2_conn_write_connection_close(
		connection->quic, &route.path, &info, udp_reserve(), MAX_UDP_PAYLOAD, &reason, now);

	if (len > 0)
		udp_commit(route.path.remote.addr, info.ecn, len, len);
}

static void end(struct connection *connection, int error, ngtcp2_tstamp now)
{
	bool is_silent = error == NGTCP2_ERR_DRAINING || error == NGTCP2_ERR_DROP_CONN ||
	                 error == NGTCP2_ERR_IDLE_CLOSE || error == NGTCP2_ERR_RETRY;

	if (!is_silent)
		send_close(connection, error, now);
	tls_close(connection->tls);
	ngtcp2_conn_del(connection->quic);
	routes_forget(connection);
	schedule_forget(connection);
	perf_forget(connection);
	datagrams_forget(connection);
	free(connection);
}

void connection_receive(struct connection *connection, const ngtcp2_path *path,
                        const ngtcp2_pkt_info *info, const uint8_t *packet, size_t len,
                        ngtcp2_tstamp now)
{
	int error = ngtcp2_conn_read_pkt(connection->quic, path, info, packet, len, now);

	if (error)
		end(connection, error, now);
	else
		schedule_turn(connection);
}

void connection_expire(struct connection *connection, ngtcp2_tstamp now)
{
	int error = ngtcp2_conn_handle_expiry(connection->quic, now);

	if (error)
		end(connection, error, now);
	else
		schedule_turn(connection);
}

static ngtcp2_ssize write_packet(ngtcp2_conn *quic, ngtcp2_path *path, ngtcp2_pkt_info *info,
                                 uint8_t *buffer, size_t room, ngtcp2_tstamp now, void *owner)
{
	struct connection *connection = owner;
	struct packet packet = {path, info, buffer, room, now};
	ngtcp2_ssize len;

	do {
		if (!STAILQ_EMPTY(&connection->datagrams))
			len = datagrams_write(connection, &packet);
		else if (!TAILQ_EMPTY(&connection->responding))
			len = perf_write(connection, &packet);
		else
			len = ngtcp2_conn_write_pkt(quic, path, info, buffer, room, now);
	} while (len == NGTCP2_ERR_WRITE_MORE);
	return len;
}

void connection_send(struct connection *connection, ngtcp2_tstamp now)
{
	ngtcp2_path_storage route;
	ngtcp2_pkt_info info = {0};
	size_t segment_len;

	ngtcp2_path_storage_zero(&route);

	ngtcp2_ssize len =
		ngtcp2_conn_write_aggregate_pkt(connection->quic, &route.path, &info, udp_reserve(),
	                                        MAX_TRAIN, &segment_len, write_packet, now);

	if (len < 0) {
		end(connection, len, now);
		return;
	}
	if (len > 0)
		udp_commit(route.path.remote.addr, info.ecn, len, segment_len);

	bool has_more = !STAILQ_EMPTY(&connection->datagrams) ||
	                !TAILQ_EMPTY(&connection->responding) ||
	                !ngtcp2_conn_get_handshake_completed(connection->quic);
	ngtcp2_tstamp expiry = ngtcp2_conn_get_expiry(connection->quic);

	if (has_more && len > 0)
		schedule_turn(connection);
	if (!has_more && expiry < now + SHORTEST_REST)
		expiry = now + SHORTEST_REST;
	schedule_timer(connection, expiry);
}
