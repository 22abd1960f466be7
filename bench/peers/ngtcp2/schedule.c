#include "schedule.h"

#include "common.h"

#define MOST_TIMERS (1 << 20)

struct timer {
	ngtcp2_tstamp time;
	struct connection *connection;
};

static TAILQ_HEAD(, connection) turns = TAILQ_HEAD_INITIALIZER(turns);
static size_t turn_count;

/* A binary heap whose root is at 1, so that the children of n are at 2n and 2n + 1. */
static struct timer heap[MOST_TIMERS + 1];
static size_t timer_count;

void schedule_turn(struct connection *connection)
{
	if (connection->awaits_turn)
		return;
	connection->awaits_turn = true;
	TAILQ_INSERT_TAIL(&turns, connection, in_turns);
	turn_count++;
}

size_t schedule_turn_count(void)
{
	return turn_count;
}

static void cancel_turn(struct connection *connection)
{
	connection->awaits_turn = false;
	TAILQ_REMOVE(&turns, connection, in_turns);
	turn_count--;
}

struct connection *schedule_take_turn(void)
{
	struct connection *connection = TAILQ_FIRST(&turns);

	cancel_turn(connection);
	return connection;
}

static void place(struct timer timer, size_t position)
{
	heap[position] = timer;
	timer.connection->heap_position = position;
}

/* Moves a hole up or down the heap until the timer fits there. */
static void settle(struct timer timer, size_t hole)
{
	for (; hole > 1 && timer.time < heap[hole / 2].time; hole /= 2)
		place(heap[hole / 2], hole);
	for (size_t child = 2 * hole; child <= timer_count; hole = child, child *= 2) {
		if (child < timer_count && heap[child + 1].time < heap[child].time)
			child++;
		if (timer.time <= heap[child].time)
			break;
		place(heap[child], hole);
	}
	place(timer, hole);
}

void schedule_timer(struct connection *connection, ngtcp2_tstamp time)
{
	size_t hole = connection->heap_position ? connection->heap_position : ++timer_count;

	if (hole > MOST_TIMERS)
		errx(1, "more than %d connections", MOST_TIMERS);
	settle((struct timer){time, connection}, hole);
}

ngtcp2_tstamp schedule_next_timer(void)
{
	return timer_count ? heap[1].time : UINT64_MAX;
}

static void cancel_timer(struct connection *connection)
{
	struct timer last = heap[timer_count--];

	if (last.connection != connection)
		settle(last, connection->heap_position);
	connection->heap_position = 0;
}

struct connection *schedule_take_timer(void)
{
	struct connection *connection = heap[1].connection;

	cancel_timer(connection);
	return connection;
}

void schedule_forget(struct connection *connection)
{
	if (connection->awaits_turn)
		cancel_turn(connection);
	if (connection->heap_position)
		cancel_timer(connection);
}
