/* libfaults, which is preloaded or linked first, fails one allocation or system call. */
#ifndef TESTS_FAULTS_H
#define TESTS_FAULTS_H

#include <stdint.h>

/* Lies in the file $TSTAGE_TEST_FAULTS, if that is set, so that another process can steer it. */
struct faults {
    char function[32];
    int64_t countdown; /* the call of that function which takes this from 1 to 0 fails */
    int64_t live_allocations;
};

extern struct faults *faults;

#endif
