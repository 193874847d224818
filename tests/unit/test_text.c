#include "harness.h"

#include <string.h>

static void sizes_read_alike_however_they_are_typed(void)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {
        {"512M", 512 << 20},
        {"512MiB", 512 << 20},
        {"512mb", 512 << 20},
        {" 512 Mi\r\n", 512 << 20},
        {"2g", UINT64_C(2) << 30},
        {"1.5G", 3 << 29},
        {".5k", 512},
        {"4096", 4096},
        {"4096 B", 4096},
        {"0", 0},
        {"1T", UINT64_C(1) << 40},
    };
    for (size_t i = 0; i < sizeof(sizes) / sizeof(sizes[0]); i++) {
        uint64_t bytes = 1;
        CU_ASSERT(shm_size_parse(sizes[i].text, &bytes) && bytes == sizes[i].bytes);
    }
}

static void ambiguous_or_overflowing_sizes_are_refused(void)
{
    static const char *const texts[] = {"",   "G",   "-1G", "1,5G",     "1.5",  "1.2.3M",
                                        "5X", "5MM", "1e9", "9000000P", "0x10", "1 2"};
    uint64_t bytes;
    for (size_t i = 0; i < sizeof(texts) / sizeof(texts[0]); i++)
        CU_ASSERT_FALSE(shm_size_parse(texts[i], &bytes));
}

static void bytes_are_shown_in_the_nearest_unit(void)
{
    CU_ASSERT_STRING_EQUAL(shm_bytes_text(1023).text, "1023 bytes");
    CU_ASSERT_STRING_EQUAL(shm_bytes_text(1024).text, "1 KiB");
    CU_ASSERT_STRING_EQUAL(shm_bytes_text(3 << 29).text, "1.5 GiB");
    CU_ASSERT_STRING_EQUAL(shm_bytes_text(UINT64_MAX).text, "16 EiB");
}

static void names_are_printable_utf8(void)
{
    static const char *const good[] = {"a", "a/b c'\"", "größe", "批次", "\xf0\x9f\x98\x80"};
    static const char *const bad[] = {
        "",     "a\n",      "\x1b[31m", "\x7f",         "\xc2\x9b",        "\xff",
        "\x80", "\xc0\xaf", "\xe2\x82", "\xed\xa0\x80", "\xf4\x90\x80\x80"};
    for (size_t i = 0; i < sizeof(good) / sizeof(good[0]); i++)
        CU_ASSERT_PTR_NULL(shm_name_problem(good[i], TSTAGE_MAX_NAME));
    for (size_t i = 0; i < sizeof(bad) / sizeof(bad[0]); i++)
        CU_ASSERT_PTR_NOT_NULL(shm_name_problem(bad[i], TSTAGE_MAX_NAME));
    CU_ASSERT_STRING_EQUAL(shm_quote("é\x1b\xff").text, "'é\\x1b\\xff'");
}

static void long_text_is_never_cut_inside_a_character(void)
{
    for (int lead = 0; lead < 3; lead++) {
        struct shm_text text = {""};
        shm_text_add(&text, "%.*s", lead, "ab");
        for (int i = 0; i < 200; i++)
            shm_text_add(&text, "批");
        CU_ASSERT_PTR_NULL(shm_name_problem(text.text, sizeof(text.text)));
        CU_ASSERT_STRING_EQUAL(text.text + strlen(text.text) - 3, "...");
    }
}

static void a_zero_size_does_not_hide_an_overflow(void)
{
    uint64_t nbytes = 1;
    struct tstage_spec spec = {TSTAGE_FLOAT32, 3, {0, 1 << 20, 1 << 20}};
    CU_ASSERT(!shm_tensor_problem(&spec, &nbytes) && nbytes == 0);
    spec.shape[2] = INT64_C(1) << 62;
    CU_ASSERT_PTR_NOT_NULL(shm_tensor_problem(&spec, &nbytes));
}

const struct test_case test_cases[] = {
    CASE(sizes_read_alike_however_they_are_typed),
    CASE(ambiguous_or_overflowing_sizes_are_refused),
    CASE(bytes_are_shown_in_the_nearest_unit),
    CASE(names_are_printable_utf8),
    CASE(long_text_is_never_cut_inside_a_character),
    CASE(a_zero_size_does_not_hide_an_overflow),
    {0},
};
