#include "listener.h"
#include "attachment.h"
#include "thread.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

int descriptor_open(struct descriptor *descriptor)
{
    descriptor->fd = link_keep_fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (descriptor->fd < 0)
        return fail(TSTAGE_RESOURCE_EXHAUSTED, "cannot make a wait set's descriptor: %s",
                    strerror(errno));
    pthread_mutex_init(&descriptor->guard, NULL);
    pthread_cond_init(&descriptor->drained, NULL);
    return TSTAGE_OK;
}

static void signal_locked(struct descriptor *descriptor)
{
    if (!descriptor->is_signalled)
        eventfd_write(descriptor->fd, 1);
    descriptor->is_signalled = true;
}

void descriptor_signal(struct descriptor *descriptor)
{
    pthread_mutex_lock(&descriptor->guard);
    signal_locked(descriptor);
    pthread_mutex_unlock(&descriptor->guard);
}

void descriptor_drain(struct descriptor *descriptor)
{
    pthread_mutex_lock(&descriptor->guard);
    if (descriptor->is_signalled) {
        eventfd_read(descriptor->fd, &(eventfd_t){0});
        descriptor->is_signalled = false;
        pthread_cond_broadcast(&descriptor->drained);
    }
    pthread_mutex_unlock(&descriptor->guard);
}

void descriptor_close(struct descriptor *descriptor)
{
    if (descriptor->fd < 0)
        return;
    close(descriptor->fd);
    pthread_cond_destroy(&descriptor->drained);
    pthread_mutex_destroy(&descriptor->guard);
}

int listener_create(tstage_client *client, struct listener **out)
{
    int status = client_enter(client);
    if (status != TSTAGE_OK)
        return status;
    *out = malloc(sizeof(**out));
    if (!*out) {
        client_leave(client);
        return fail(TSTAGE_RESOURCE_EXHAUSTED, "this process is out of memory");
    }
    **out = (struct listener){.client = client,
                              .bell = shm_bell(client->space.root, client->space.client)};
    return TSTAGE_OK;
}

/* The thread does not sleep on the bell again until the program has drained the descriptor. A burst
 * of puts then costs its producer two wakes, and not one for each. */
static void *relay(void *argument)
{
    struct listener *listener = argument;
    struct descriptor *descriptor = listener->descriptor;
    while (!atomic_load(&listener->stopping)) {
        int64_t signal_at = atomic_load(&listener->signal_at);
        if (signal_at && shm_now() >= signal_at) {
            atomic_store(&listener->signal_at, 0);
        } else if (shm_event_observe(listener->bell) == listener->seen) {
            shm_event_sleep(listener->bell, listener->seen, signal_at ? signal_at : SHM_NEVER);
            continue;
        }
        pthread_mutex_lock(&descriptor->guard);
        while (descriptor->is_signalled && !atomic_load(&listener->stopping))
            pthread_cond_wait(&descriptor->drained, &descriptor->guard);
        listener->seen = shm_event_observe(listener->bell);
        signal_locked(descriptor);
        pthread_mutex_unlock(&descriptor->guard);
    }
    return NULL;
}

int listener_start(struct listener *listener, struct descriptor *descriptor)
{
    if (listener->descriptor)
        return TSTAGE_OK;
    listener->descriptor = descriptor;
    listener->seen = shm_event_observe(listener->bell);
    int status = thread_start(&listener->thread, "tstage-wait", relay, listener);
    if (status != TSTAGE_OK)
        listener->descriptor = NULL;
    return status;
}

void listener_signal_by(struct listener *listener, int64_t time)
{
    if (atomic_compare_exchange_strong(&listener->signal_at, &(int64_t){0}, time))
        shm_event_notify(listener->bell);
}

void listener_free(struct listener *listener)
{
    struct descriptor *descriptor = listener->descriptor;
    if (descriptor) {
        pthread_mutex_lock(&descriptor->guard);
        atomic_store(&listener->stopping, true);
        pthread_cond_broadcast(&descriptor->drained);
        pthread_mutex_unlock(&descriptor->guard);
        shm_event_force(listener->bell);
        pthread_join(listener->thread, NULL);
    }
    client_leave(listener->client);
    free(listener);
}
