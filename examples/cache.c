/* Makes each sample once for the whole host. A second run finds them all in the cache.
 *
 *     cc cache.c $(pkg-config --cflags --libs tstage) -o cache
 *     tstage run -- sh -c './cache && ./cache'
 */
#include <stdio.h>
#include <stdlib.h>

#include <tstage.h>

enum {
    SAMPLES = 100,
    LENGTH = 1000,
};

/* How long to wait for another process that is making the same sample. */
static const int64_t patience_ns = 10000000000;
static const struct tstage_spec spec = {.dtype = TSTAGE_FLOAT32, .rank = 1, .shape = {LENGTH}};

static void check(int status)
{
    if (status != TSTAGE_OK) {
        fprintf(stderr, "error: %s\n", tstage_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Stands for slow work whose result is always the same, such as decoding a file. */
static tstage_tensor *make_sample(tstage_client *client, int index)
{
    tstage_tensor *sample;
    check(tstage_tensor_alloc(client, &spec, NULL, &sample));
    float *values = tstage_tensor_data(sample);
    for (int i = 0; i < LENGTH; i++)
        values[i] = (float)index;
    return sample;
}

int main(void)
{
    tstage_client *client;
    tstage_object *cache;
    check(tstage_connect(NULL, &client));
    check(tstage_cache_open(
        client, "samples", &TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1), &cache));

    int made = 0;
    double sum = 0;
    for (int index = 0; index < SAMPLES; index++) {
        tstage_tensor *sample;
        bool found;
        /* A miss claims the key, so that other processes wait for our put. Any bytes are a key. */
        check(tstage_cache_get_or_claim(cache, &index, sizeof(index), &sample, 1, patience_ns,
                                        &found));
        if (!found) {
            enum tstage_cache_outcome outcome; /* a full cache is no error: we have the sample */
            sample = make_sample(client, index);
            check(
                tstage_cache_put(cache, &index, sizeof(index), &sample, 1, patience_ns, &outcome));
            made++;
        }
        const float *values = tstage_tensor_data(sample);
        sum += values[LENGTH - 1];
        tstage_tensor_release(sample);
    }
    printf("made %d of %d samples, whose last values add up to %.0f\n", made, SAMPLES, sum);

    tstage_object_close(cache); /* the entries stay, until `tstage rm samples` */
    tstage_close(client);
    return EXIT_SUCCESS;
}
