/* One epoll loop serves a timer, which puts jobs into a queue, and the queue, which it leases from.
 *
 *     cc epoll.c $(pkg-config --cflags --libs tstage) -o epoll
 *     tstage run -- ./epoll
 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <tstage.h>

enum {
    JOBS = 3,
    TICK_NS = 10000000,
    JOBS_TAG = 1,
};

static const struct tstage_spec spec = {.dtype = TSTAGE_INT64};

static void check(int status)
{
    if (status != TSTAGE_OK) {
        fprintf(stderr, "error: %s\n", tstage_last_error());
        exit(EXIT_FAILURE);
    }
}

static int check_system(int result)
{
    if (result < 0) {
        perror("error");
        exit(EXIT_FAILURE);
    }
    return result;
}

/* Any other process could do this instead. */
static void add_job(tstage_client *client, tstage_object *jobs, int64_t number)
{
    tstage_tensor *tensor;
    check(tstage_tensor_wrap(client, &spec, &number, NULL, &tensor));
    check(tstage_queue_put(jobs, &tensor, 1, TSTAGE_FOREVER));
    tstage_tensor_release(tensor);
    if (number == JOBS)
        check(tstage_object_finish(jobs, TSTAGE_FOREVER));
}

/* Returns false once the queue has ended. */
static bool do_job(tstage_object *jobs)
{
    tstage_tensor *tensor;
    tstage_lease *lease;
    int status = tstage_queue_lease(jobs, &tensor, 1, 0, &lease);
    if (status == TSTAGE_TIMEOUT || status == TSTAGE_END_OF_SEQUENCE)
        return status == TSTAGE_TIMEOUT; /* another consumer came first */
    check(status);
    printf("job %" PRId64 ", attempt %" PRIu32 "\n", *(const int64_t *)tstage_tensor_data(tensor),
           tstage_lease_attempt(lease));
    tstage_tensor_release(tensor);
    check(tstage_lease_ack(&lease, TSTAGE_FOREVER));
    return true;
}

int main(void)
{
    tstage_client *client;
    tstage_object *jobs;
    tstage_wait_set *set;
    int set_fd;
    check(tstage_connect(NULL, &client));
    check(tstage_queue_open(
        client, "jobs",
        &TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1, .flags = TSTAGE_EPHEMERAL),
        &jobs));
    check(tstage_wait_set_create(&set));
    check(tstage_wait_set_add(set, JOBS_TAG, &TSTAGE_WATCH_OPTS(.object = jobs)));
    check(tstage_wait_set_fd(set, &set_fd));

    int timer = check_system(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    check_system(timerfd_settime(timer, 0, &(struct itimerspec){{0, TICK_NS}, {0, TICK_NS}}, NULL));
    int epoll = check_system(epoll_create1(EPOLL_CLOEXEC));
    check_system(
        epoll_ctl(epoll, EPOLL_CTL_ADD, timer, &(struct epoll_event){EPOLLIN, {.fd = timer}}));
    check_system(
        epoll_ctl(epoll, EPOLL_CTL_ADD, set_fd, &(struct epoll_event){EPOLLIN, {.fd = set_fd}}));

    int64_t added = 0;
    for (bool running = true; running;) {
        struct epoll_event event;
        int events = epoll_wait(epoll, &event, 1, -1);
        if (events < 0 && errno == EINTR)
            continue;
        check_system(events);
        if (event.data.fd == timer) {
            uint64_t ticks;
            check_system((int)read(timer, &ticks, sizeof(ticks)));
            if (added < JOBS)
                add_job(client, jobs, ++added);
        } else {
            uint64_t tag;
            size_t ready;
            check(tstage_wait_set_wait(set, &tag, 1, &ready, 0));
            running = ready == 0 || do_job(jobs);
        }
    }
    close(epoll);
    close(timer);
    tstage_wait_set_release(set);
    tstage_object_close(jobs);
    tstage_close(client);
    return EXIT_SUCCESS;
}
