#include "server.h"
#include "departure.h"
#include "growth.h"
#include "requests.h"
#include "upkeep.h"

#include <errno.h>
#include <unistd.h>

static void reject(struct connection *connection, const struct shm_request *request,
                   const char *problem)
{
    struct answer answer;
    answer_init(&answer);
    refuse(&answer, TSTAGE_FAILED_PRECONDITION,
           "the broker, tstaged " TSTAGE_VERSION ", refused a message: %s", problem);
    connection_reply(connection, request->serial, &answer);

    /* A member may still be writing to its buffers, so it is reaped only once it has really gone.
     */
    if (connection->member) {
        connection->ignored = true;
        watch_only_hangup(&connection->socket);
    } else {
        connection_close(connection);
    }
}

static void hang_up(struct connection *connection, bool holds_nothing)
{
    const struct member *member = connection->member;
    /* A dying process may close its socket while a GPU still reads and writes its buffers. */
    if (member && member->uses_gpu && !holds_nothing && member->process.fd >= 0)
        watch_close(&connection->socket);
    else if (member)
        member_depart(connection->member, holds_nothing);
    else
        connection_close(connection);
}

static void connection_serve(struct connection *connection)
{
    if (connection->ignored) {
        if (connection_has_hung_up(connection))
            hang_up(connection, false);
        return;
    }
    for (int served = 0; served < REQUESTS_PER_TURN; served++) {
        struct shm_request request = {0};
        int fd;
        ssize_t length = connection_receive(connection, &request, &fd);
        /* A reset says only that the peer left a reply unread; its own packets follow. */
        if (length < 0 && errno == ECONNRESET)
            continue;
        if (length < 0)
            return;
        const char *problem = connection_request_problem(&request, (size_t)length);
        bool goodbye = !problem && request.type == SHM_TELL_GOODBYE;
        if ((problem || goodbye) && fd >= 0)
            close(fd);
        if (goodbye || (length == 0 && connection_has_hung_up(connection))) {
            hang_up(connection, goodbye);
            return;
        }
        if (problem || !request_handle(connection, &request, fd)) {
            reject(connection, &request, problem ? problem : "it is out of turn");
            return;
        }
    }
}

static void socket_ready(struct watch *watch)
{
    connection_serve(OWNER_OF(watch, struct connection, socket));
}

void server_accept(struct broker *broker, int fd)
{
    connection_accept(broker, fd, socket_ready);
}

void server_run(struct broker *broker, struct restore *restore)
{
    while (!broker->loop.stopping) {
        bool growing = growth_step(broker);
        int64_t next = restore_poll_members(restore, shm_now());
        next = shm_earlier(next, upkeep_run(broker));
        loop_serve(&broker->loop, growing ? 0 : next);
    }
}

void server_close(struct broker *broker)
{
    EACH_SAFELY (struct connection, connection, &broker->unattached)
        connection_close(connection);
}
