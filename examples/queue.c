/* A child process fills tensors in shared memory, and its parent reads them where they lie.
 *
 *     cc queue.c $(pkg-config --cflags --libs tstage) -o queue
 *     tstage run -- ./queue
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tstage.h>

enum {
    BATCHES = 5,
    LENGTH = 1000,
};

/* Without a timeout, one side would wait for ever if the other were killed. */
static const int64_t patience_ns = 10000000000;
static const struct tstage_spec spec = {.dtype = TSTAGE_FLOAT32, .rank = 1, .shape = {LENGTH}};

static void check(int status)
{
    if (status != TSTAGE_OK) {
        fprintf(stderr, "error: %s\n", tstage_last_error());
        exit(EXIT_FAILURE);
    }
}

static void produce(tstage_client *client, tstage_object *queue)
{
    for (int batch = 1; batch <= BATCHES; batch++) {
        tstage_tensor *tensor;
        check(tstage_tensor_alloc(client, &spec, NULL, &tensor));
        float *values = tstage_tensor_data(tensor);
        for (int i = 0; i < LENGTH; i++)
            values[i] = (float)batch;
        check(tstage_queue_put(queue, &tensor, 1, patience_ns)); /* moves the memory */
        tstage_tensor_release(tensor);                           /* frees only the handle */
    }
    check(tstage_object_finish(queue, patience_ns));
}

static void consume(tstage_object *queue)
{
    tstage_tensor *tensor;
    int status;
    while ((status = tstage_queue_get(queue, &tensor, 1, patience_ns)) != TSTAGE_END_OF_SEQUENCE) {
        check(status);
        const float *values = tstage_tensor_data(tensor);
        double sum = 0;
        for (int i = 0; i < LENGTH; i++)
            sum += values[i];
        printf("got a batch whose sum is %.0f\n", sum);
        tstage_tensor_release(tensor); /* the producer may now reuse the memory */
    }
}

int main(void)
{
    tstage_client *client;
    tstage_object *queue;
    check(tstage_connect(NULL, &client));
    check(tstage_queue_open(client, "example",
                            &TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1,
                                                .capacity = 2, .flags = TSTAGE_EPHEMERAL),
                            &queue));

    pid_t child = fork(); /* the child reconnects by itself */
    if (child < 0) {
        perror("fork");
        return EXIT_FAILURE;
    }
    if (child == 0) {
        produce(client, queue);
    } else {
        consume(queue);
        waitpid(child, NULL, 0);
    }
    tstage_object_close(queue);
    tstage_close(client);
    return EXIT_SUCCESS;
}
