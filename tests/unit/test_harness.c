#include "harness.h"

#include <unistd.h>

static void false_assertion_fails(void)
{
    CU_ASSERT(random_below(1) == 1);
}

static void leaked_descriptor_fails(void)
{
    CU_ASSERT(dup(STDOUT_FILENO) >= 0);
}

static void case_without_assertions_fails(void)
{
}

const struct test_case test_cases[] = {
    {"false_assertion_fails", false_assertion_fails, true},
    {"leaked_descriptor_fails", leaked_descriptor_fails, true},
    {"case_without_assertions_fails", case_without_assertions_fails, true},
    {0},
};
