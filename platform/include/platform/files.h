/* Numbers in the files of /proc and /sys. */
#pragma once

#include <stdint.h>

/* The number after `key` at the start of a line, or `otherwise` if there is none, as for "max". */
uint64_t file_number(const char *folder, const char *name, const char *key, uint64_t otherwise);
