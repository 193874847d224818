/* What the hardware and the kernel give with no buffers, no ownership and no recovery. */
#include <errno.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <rte_ring.h>

#include "channel.h"

/* ---- One cache line, polled or slept on ---- */

struct line {
    _Alignas(128) _Atomic uint64_t value; /* CPUs fetch lines in pairs */
    _Atomic uint32_t futex;
};

static struct line *lines;
static uint64_t last_seen;

static void line_create(void)
{
    lines = shared_memory(2 * sizeof(*lines));
}

static void line_send(int lane, uint64_t value)
{
    atomic_store_explicit(&lines[lane].value, value, memory_order_release);
}

static uint64_t line_receive(int lane)
{
    uint64_t value;
    do
        value = atomic_load_explicit(&lines[lane].value, memory_order_acquire);
    while (value == last_seen);
    return last_seen = value;
}

static void futex_send(int lane, uint64_t value)
{
    line_send(lane, value);
    lines[lane].futex++;
    syscall(SYS_futex, &lines[lane].futex, FUTEX_WAKE, 1, NULL, NULL, 0);
}

static uint64_t futex_receive(int lane)
{
    for (;;) {
        uint32_t wakes = lines[lane].futex;
        if (lines[lane].value != last_seen)
            return line_receive(lane);
        syscall(SYS_futex, &lines[lane].futex, FUTEX_WAIT, wakes, NULL, NULL, 0);
    }
}

const struct channel cache_line_channel = {
    .name = "cache_line", .create = line_create, .send = line_send, .receive = line_receive};
const struct channel futex_channel = {
    .name = "futex", .create = line_create, .send = futex_send, .receive = futex_receive};

/* ---- DPDK's ring, single-producer and single-consumer, with the value as its element ---- */

static struct rte_ring *rings[2];

static void ring_create(void)
{
    const unsigned slots = 1024;
    for (int lane = 0; lane < 2; lane++) {
        rings[lane] = shared_memory((size_t)rte_ring_get_memsize_elem(sizeof(uint64_t), slots));
        if (rte_ring_init(rings[lane], "lane", slots, RING_F_SP_ENQ | RING_F_SC_DEQ) != 0)
            die("rte_ring_init failed");
    }
}

static void ring_send(int lane, uint64_t value)
{
    while (rte_ring_sp_enqueue_elem(rings[lane], &value, sizeof(value)) != 0)
        continue;
}

static uint64_t ring_receive(int lane)
{
    uint64_t value = 0;
    while (rte_ring_sc_dequeue_elem(rings[lane], &value, sizeof(value)) != 0)
        continue;
    return value;
}

const struct channel rte_ring_channel = {
    .name = "rte_ring", .create = ring_create, .send = ring_send, .receive = ring_receive};

/* ---- A Unix stream socket, with one system call for each message on each side ---- */

static int sockets[2];

static void socket_create(void)
{
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) != 0)
        die("socketpair: %s", strerror(errno));
}

static void socket_send(int lane, uint64_t value)
{
    uint64_t message[LINE_WORDS];
    write_line(message, value);
    if (send(sockets[lane], message, sizeof(message), 0) != sizeof(message))
        die("send: %s", strerror(errno));
}

static uint64_t socket_receive(int lane)
{
    uint64_t message[LINE_WORDS];
    if (recv(sockets[!lane], message, sizeof(message), MSG_WAITALL) != sizeof(message))
        die("recv: %s", strerror(errno));
    return read_line(message);
}

const struct channel unix_socket_channel = {
    .name = "unix_socket", .create = socket_create, .send = socket_send, .receive = socket_receive};
