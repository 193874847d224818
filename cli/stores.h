/* The rows of caches and snapshots in a report. */
#ifndef TSTAGE_CLI_STORES_H
#define TSTAGE_CLI_STORES_H

#include "reading.h"
#include "text.h"

struct grid caches_grid(void);
/* `earlier` is the same cache in the last reading, or NULL. */
void caches_add(struct grid *grid, const json_t *cache, const json_t *earlier, double elapsed_s);

struct grid snapshots_grid(void);
void snapshots_add(struct grid *grid, const json_t *snapshot);

#endif
