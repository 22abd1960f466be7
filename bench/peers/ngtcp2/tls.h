/* OpenSSL's part of the handshake. */
#pragma once

#include <stdbool.h>

#include <ngtcp2/ngtcp2_crypto.h>
#include <ngtcp2/ngtcp2_crypto_ossl.h>

void tls_load(const char *certificate_file, const char *key_file);

/* `owner` must stay where it is until tls_close. */
ngtcp2_crypto_ossl_ctx *tls_accept(ngtcp2_crypto_conn_ref *owner);
bool tls_chose_fan_out(ngtcp2_crypto_ossl_ctx *tls);
void tls_close(ngtcp2_crypto_ossl_ctx *tls);

void tls_random(uint8_t *bytes, size_t len);
