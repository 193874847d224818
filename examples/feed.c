/* One producer writes each frame once, and two reader processes both read that one copy.
 *
 *     cc feed.c $(pkg-config --cflags --libs tstage) -o feed
 *     tstage run -- ./feed
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tstage.h>

enum {
    READERS = 2,
    FRAMES = 10,
    HEIGHT = 480,
    WIDTH = 640,
};

/* Without a timeout, the producer would wait for ever for a reader that never starts. */
static const int64_t patience_ns = 10000000000;
static const struct tstage_spec spec = {.dtype = TSTAGE_UINT8, .rank = 2, .shape = {HEIGHT, WIDTH}};

static void check(int status)
{
    if (status != TSTAGE_OK) {
        fprintf(stderr, "error: %s\n", tstage_last_error());
        exit(EXIT_FAILURE);
    }
}

static void produce(tstage_client *client, tstage_object *feed)
{
    /* A reader gets only the frames that are put after it has joined. */
    check(tstage_feed_wait_for_readers(feed, READERS, patience_ns));
    for (int number = 1; number <= FRAMES; number++) {
        tstage_tensor *frame;
        check(tstage_tensor_alloc(client, &spec, NULL, &frame));
        memset(tstage_tensor_data(frame), number, (size_t)HEIGHT * WIDTH);
        check(tstage_feed_put(feed, &frame, 1, patience_ns)); /* waits for a reader that lags */
        tstage_tensor_release(frame);
    }
    check(tstage_object_finish(feed, patience_ns));
}

static void read_frames(tstage_client *client, tstage_object *feed, int reader)
{
    tstage_iterator *frames;
    check(tstage_iterator_create(client, &spec, 1, &frames));
    check(tstage_iterator_make(frames, feed, 0, 1, patience_ns)); /* shard 0 of 1: every frame */

    tstage_tensor *frame;
    int status, count = 0, sum = 0;
    while ((status = tstage_iterator_get_next(frames, &frame, 1, patience_ns)) !=
           TSTAGE_END_OF_SEQUENCE) {
        check(status);
        const uint8_t *pixels = tstage_tensor_data(frame); /* the other reader has them too */
        count++;
        sum += pixels[0];
        tstage_tensor_release(frame);
    }
    printf("reader %d: %d frames, whose first pixels add up to %d\n", reader, count, sum);
    tstage_iterator_release(frames);
}

int main(void)
{
    tstage_client *client;
    tstage_object *feed;
    check(tstage_connect(NULL, &client));
    check(tstage_feed_open(
        client, "frames",
        &TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1, .flags = TSTAGE_EPHEMERAL),
        &feed));

    int reader = 0; /* stays 0 in the producer */
    for (int next = 1; next <= READERS && reader == 0; next++) {
        pid_t child = fork(); /* the child reconnects by itself */
        if (child < 0) {
            perror("fork");
            return EXIT_FAILURE;
        }
        reader = child == 0 ? next : 0;
    }
    if (reader != 0)
        read_frames(client, feed, reader);
    else
        produce(client, feed);

    while (wait(NULL) > 0)
        continue;
    tstage_object_close(feed);
    tstage_close(client);
    return EXIT_SUCCESS;
}
