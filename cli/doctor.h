/* The examinations behind `tstage doctor`. Each prints its findings and changes nothing. */
#ifndef TSTAGE_CLI_DOCTOR_H
#define TSTAGE_CLI_DOCTOR_H

#include "cli.h"

#include <glob.h>

#define NODE_FOLDER "/sys/devices/system/node"
#define NEWER_KERNEL "sudo apt install linux-image-generic  # or your distribution's newest; reboot"

enum verdict {
    FINE,
    ADVICE,  /* tstage works, but could do better */
    PROBLEM, /* tstage will not work */
};

/* Every finding other than FINE is followed by at least one remedy: a command to paste. */
void finding(enum verdict verdict, const char *topic, const char *format, ...) PRINTF_LIKE(3, 4);
void remedy(const char *format, ...) PRINTF_LIKE(1, 2);

struct line {
    char text[512];
};
/* What follows `prefix` on the first line of the file that starts with it, without the blanks
 * around it. Empty if there is no such line or file. */
struct line read_field(const char *prefix, const char *path_format, ...) PRINTF_LIKE(2, 3);
/* The number that a file starts with, or -1. */
long long read_number(const char *path_format, ...) PRINTF_LIKE(1, 2);
/* Matching paths, with numbers in their natural order. The caller uses globfree(). */
glob_t find_paths(const char *pattern_format, ...) PRINTF_LIKE(1, 2);
/* `text` as one word of a shell command. The caller frees it. */
char *shell_word(const char *text);

void examine_kernel(void);
void examine_hugepages(void);
void examine_cgroups(void);
void examine_system_calls(void);
void examine_topology(void);
void examine_gpus(void);

#endif
