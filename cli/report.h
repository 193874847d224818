/* The page that status prints and top shows. */
#ifndef TSTAGE_CLI_REPORT_H
#define TSTAGE_CLI_REPORT_H

#include "survey.h"

#include <stdio.h>

/* Rates and the slow side come from the difference to `before`, which may be empty. */
void report_print(FILE *out, int columns, const struct survey *now, const struct survey *before);

#endif
