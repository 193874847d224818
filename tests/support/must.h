/* For the test programs that end at the first call of the library that fails. */
#ifndef TSTAGE_TESTS_MUST_H
#define TSTAGE_TESTS_MUST_H

#include <tstage.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Not exit(), which in a forked child would write the parent's buffered output again. */
static inline void must(int status)
{
    if (status != TSTAGE_OK) {
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, tstage_last_error());
        _exit(EXIT_FAILURE);
    }
}

#endif
