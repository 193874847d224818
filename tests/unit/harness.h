/* Runs CUnit cases, each in a process of its own, and reports them as TAP. */
#ifndef TESTS_HARNESS_H
#define TESTS_HARNESS_H

#include <shm/tables.h>

#include <CUnit/CUnit.h>
#include <stdlib.h>

struct test_case {
    const char *name;
    void (*run)(void);
    bool must_fail; /* it proves that the harness notices a fault */
};
#define CASE(function)                                                                             \
    {                                                                                              \
#function, function, false                                                                 \
    }

/* Each program defines this list, and ends it with an empty case. */
extern const struct test_case test_cases[];

/* CUnit's fatal assertion leaves by longjmp, which analysers cannot see. */
#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        bool holds = (condition);                                                                  \
        CU_assertImplementation(holds, __LINE__, #condition, __FILE__, "", CU_TRUE);               \
        if (!holds)                                                                                \
            abort();                                                                               \
    } while (0)

/* The same sequence in every run. */
uint64_t random_below(uint64_t limit);

/* A container in private memory, with a root and one more region, seen by client TEST_CLIENT. */
#define TEST_CLIENT (SHM_SLOTS + 1)
#define TEST_REGION 2
struct shm_op *container_new(uint64_t region_bytes);
void container_list(struct shm_op *op, const struct shm_definition *definition,
                    struct shm_handle *object);
/* The checker's finding; empty if all is well. */
struct shm_text container_check(struct shm_op *op);
void container_sweep(struct shm_op *op);

/* A tuple of one int64 scalar. */
struct shm_tuple scalar_tuple(struct shm_op *op, int64_t value);
int64_t release_scalar(const struct shm_read *read);

#endif
