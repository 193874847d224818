/* Copying samples into a batch that is larger than the caches. Every contender fills the same kind
 * of tensor from the same samples. */
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "trial.h"

#define SAMPLE_BYTES ((size_t)3 * 224 * 224)
#define SAMPLES 16

static tstage_client *client;
static tstage_tensor *batch;
static size_t batch_samples;
static _Alignas(64) char samples[SAMPLES][SAMPLE_BYTES];
static void (*copy_sample)(size_t offset, const char *sample);

static char *batch_at(size_t offset)
{
    return (char *)tstage_tensor_data(batch) + offset;
}

static void copy_with_tstage(size_t offset, const char *sample)
{
    static const struct tstage_spec spec = {TSTAGE_UINT8, 3, {3, 224, 224}};
    tstage_tensor *source;
    check(tstage_tensor_wrap(client, &spec, sample, NULL, &source));
    check(tstage_tensor_write(batch, offset, source));
    tstage_tensor_release(source);
}

static void copy_with_memcpy(size_t offset, const char *sample)
{
    memcpy(batch_at(offset), sample, SAMPLE_BYTES);
}

#ifdef __x86_64__
__attribute__((target("avx"))) static void copy_streaming(size_t offset, const char *sample)
{
    __m256i *to = (__m256i *)batch_at(offset);
    const __m256i *from = (const __m256i *)sample;
    for (size_t i = 0; i < SAMPLE_BYTES / sizeof(*to); i += 2) {
        _mm256_stream_si256(to + i, _mm256_load_si256(from + i));
        _mm256_stream_si256(to + i + 1, _mm256_load_si256(from + i + 1));
    }
    _mm_sfence();
}
#endif

static void fill_batch(void)
{
    for (size_t i = 0; i < batch_samples; i++)
        copy_sample(i * SAMPLE_BYTES, samples[i % SAMPLES]);
}

static void fill_repeatedly(const struct trial *trial, int worker)
{
    (void)worker;
    for (int i = 0; i < SAMPLES; i++)
        memset(samples[i], i + 1, SAMPLE_BYTES);
    struct tstage_spec spec = {TSTAGE_UINT8, 2, {(int64_t)batch_samples, SAMPLE_BYTES}};
    client = connect_client();
    check(tstage_tensor_alloc(client, &spec, NULL, &batch));
    time_steps(trial, fill_batch);
    for (size_t i = 0; i < batch_samples; i++) {
        if (memcmp(batch_at(i * SAMPLE_BYTES), samples[i % SAMPLES], SAMPLE_BYTES) != 0)
            die("%s copied sample %zu wrongly", trial->contender, i);
    }
    tstage_tensor_release(batch);
    tstage_close(client);
}

void measure_write(const struct trial *trial)
{
    if (strcmp(trial->contender, "tstage") == 0)
        copy_sample = copy_with_tstage;
    if (strcmp(trial->contender, "memcpy") == 0)
        copy_sample = copy_with_memcpy;
#ifdef __x86_64__
    if (strcmp(trial->contender, "streaming_stores") == 0 && __builtin_cpu_supports("avx"))
        copy_sample = copy_streaming;
#endif
    if (!copy_sample)
        die("this CPU cannot copy with '%s'", trial->contender);
    batch_samples = trial->parameter;
    run_workers(trial, 1, fill_repeatedly);
    report("gb_per_s", (double)(batch_samples * SAMPLE_BYTES) / median_step_ns(1));
    report_latency((unsigned)batch_samples, 1);
}
