/* The sizes of this machine's pages, and a way to have pages that reports failure. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

uint64_t pages_base_size(void);
/* What one table of base pages covers: 2 MiB with pages of 4 KiB, 512 MiB with those of 64 KiB. */
uint64_t pages_transparent_size(void);
bool pages_have_pool(uint64_t page_size);

/* Faults in every page of a shared mapping, and changes none of its bytes. Returns 0, or an errno
 * where a store would have raised SIGBUS. */
int pages_populate(char *start, uint64_t bytes, uint64_t page_size);
