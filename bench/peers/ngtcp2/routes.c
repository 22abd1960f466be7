#include "routes.h"

#include <string.h>

#include "common.h"

struct route {
	ngtcp2_cid id;
	struct connection *connection;
	LIST_ENTRY(route) in_bucket, in_connection;
};

static LIST_HEAD(bucket, route) buckets[UINT16_MAX + 1];

/* Our IDs are random, and so is the first one of the benchmark's client. */
static struct bucket *bucket_of(const uint8_t *id, size_t len)
{
	return &buckets[len < 2 ? 0 : id[0] << 8 | id[1]];
}

void routes_add(struct connection *connection, const ngtcp2_cid *id)
{
	struct route *route = allocate(sizeof(*route));

	route->id = *id;
	route->connection = connection;
	LIST_INSERT_HEAD(bucket_of(id->data, id->datalen), route, in_bucket);
	LIST_INSERT_HEAD(&connection->routes, route, in_connection);
}

static void discard(struct route *route)
{
	LIST_REMOVE(route, in_bucket);
	LIST_REMOVE(route, in_connection);
	free(route);
}

void routes_remove(struct connection *connection, const ngtcp2_cid *id)
{
	struct route *route;

	LIST_FOREACH (route, &connection->routes, in_connection) {
		if (ngtcp2_cid_eq(&route->id, id)) {
			discard(route);
			return;
		}
	}
}

void routes_forget(struct connection *connection)
{
	while (!LIST_EMPTY(&connection->routes))
		discard(LIST_FIRST(&connection->routes));
}

struct connection *routes_find(const uint8_t *id, size_t len)
{
	struct route *route;

	LIST_FOREACH (route, bucket_of(id, len), in_bucket) {
		if (route->id.datalen == len && !memcmp(route->id.data, id, len))
			return route->connection;
	}
	return NULL;
}
