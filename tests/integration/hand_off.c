/* usage: hand_off ROUNDS
 * Allocates, puts, gets and releases twice, in a process that has a second thread, as trainers do.
 * It is for counting instructions. */
#include "../support/must.h"

#include <pthread.h>

static void *stay_idle(void *unused)
{
    pause();
    return unused;
}

int main(int argc, char **argv)
{
    const struct tstage_spec line = {TSTAGE_UINT8, 1, {64}};
    pthread_t thread;
    tstage_client *client;
    tstage_object *queue;
    if (argc != 2 || pthread_create(&thread, NULL, stay_idle, NULL) != 0)
        return EXIT_FAILURE;
    must(tstage_connect(NULL, &client));
    must(tstage_queue_open(client, "counted",
                           &TSTAGE_OBJECT_OPTS(.components = &line, .component_count = 1,
                                               .capacity = 1024, .flags = TSTAGE_EPHEMERAL),
                           &queue));
    for (long rounds = strtol(argv[1], NULL, 10); rounds > 0; rounds--) {
        tstage_tensor *sent, *got;
        must(tstage_tensor_alloc(client, &line, NULL, &sent));
        must(tstage_queue_put(queue, &sent, 1, TSTAGE_FOREVER));
        must(tstage_queue_get(queue, &got, 1, TSTAGE_FOREVER));
        tstage_tensor_release(sent);
        tstage_tensor_release(got);
    }
    tstage_object_close(queue);
    tstage_close(client);
    return EXIT_SUCCESS;
}
