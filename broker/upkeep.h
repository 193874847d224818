/* Work that no request waits for: collecting after the dead and the destroyed, and giving unused
 * memory back. Both walk whole heaps, so each rests in proportion to how long it took. */
#pragma once

#include "container.h"

/* Collects now if anything is pending. True if that happened and is complete. */
bool upkeep_collect(struct container *container);
/* Gives back every region that can be emptied, however recently it was used. */
void upkeep_reclaim(struct container *container);
/* Does what is due, and returns when more will be. */
int64_t upkeep_run(struct broker *broker);
