#include "tls.h"

#include <string.h>

#include <openssl/rand.h>

#include "common.h"

/* Each name follows its length. */
static const uint8_t protocols[] = "\004perf\017" FAN_OUT;

static SSL_CTX *context;

static int choose_protocol(SSL *ssl, const uint8_t **chosen, uint8_t *chosen_len,
                           const uint8_t *offered, unsigned offered_len, void *unused)
{
	int result = SSL_select_next_proto((uint8_t **)chosen, chosen_len, protocols,
	                                   sizeof(protocols) - 1, offered, offered_len);

	return result == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

void tls_load(const char *certificate_file, const char *key_file)
{
	/* The host's configuration is for the host's version. */
	if (!OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, NULL) || ngtcp2_crypto_ossl_init() ||
	    !(context = SSL_CTX_new(TLS_server_method())))
		errx(1, "cannot start OpenSSL");
	if (SSL_CTX_use_certificate_chain_file(context, certificate_file) != 1 ||
	    SSL_CTX_use_PrivateKey_file(context, key_file, SSL_FILETYPE_PEM) != 1)
		errx(1, "--cert and --key must be a matching pair of PEM files");
	SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
	SSL_CTX_set_alpn_select_cb(context, choose_protocol, NULL);
	SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
	/* A ticket holds its whole session. */
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
}

ngtcp2_crypto_ossl_ctx *tls_accept(ngtcp2_crypto_conn_ref *owner)
{
	SSL *ssl = SSL_new(context);
	ngtcp2_crypto_ossl_ctx *tls;

	if (!ssl || ngtcp2_crypto_ossl_configure_server_session(ssl) ||
	    ngtcp2_crypto_ossl_ctx_new(&tls, ssl))
		errx(1, "cannot make a TLS session");
	SSL_set_app_data(ssl, owner);
	SSL_set_accept_state(ssl);
	return tls;
}

bool tls_chose_fan_out(ngtcp2_crypto_ossl_ctx *tls)
{
	const uint8_t *name;
	unsigned len;

	SSL_get0_alpn_selected(ngtcp2_crypto_ossl_ctx_get_ssl(tls), &name, &len);
	return len == strlen(FAN_OUT) && !memcmp(name, FAN_OUT, len);
}

void tls_close(ngtcp2_crypto_ossl_ctx *tls)
{
	SSL *ssl = ngtcp2_crypto_ossl_ctx_get_ssl(tls);

	SSL_set_app_data(ssl, NULL);
	SSL_free(ssl);
	ngtcp2_crypto_ossl_ctx_del(tls);
}

void tls_random(uint8_t *bytes, size_t len)
{
	if (RAND_bytes(bytes, len) != 1)
		errx(1, "OpenSSL has no random numbers");
}
