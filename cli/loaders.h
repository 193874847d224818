/* The rows of the page that answer "is it the loader or the trainer?". */
#pragma once

#include "reading.h"

#include <stdio.h>

/* Whether an object belongs to a loader, whose row stands for it. The sleeps on a loader's queues
 * would mislead: workers that wait for orders are ahead of the trainer, not held up by it. */
bool is_part_of_loader(const json_t *container, const json_t *object);

/* `earlier` is the same container, `elapsed_s` before. It may be NULL. */
void loaders_print(FILE *out, int columns, const json_t *container, const json_t *earlier,
                   double elapsed_s);
