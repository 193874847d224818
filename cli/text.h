/* Text for people. Whatever another process chose, such as a name, reaches a terminal only through
 * text_print(). */
#ifndef TSTAGE_CLI_TEXT_H
#define TSTAGE_CLI_TEXT_H

#include "cli.h"

#include <jansson.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>

#define TEXT_UNLIMITED INT_MAX

/* The caller frees the result. */
char *text_format(const char *format, ...) PRINTF_LIKE(1, 2);
char *text_vformat(const char *format, va_list values) PRINTF_LIKE(1, 0);

/* Writes `text` in at most `columns` columns, ending in '~' if it had to be cut, and returns how
 * many it took. Bytes that are no visible character in this locale appear as \xNN. */
int text_print(FILE *out, const char *text, int columns);
int text_width(const char *text);
/* text_print() of a formatted line, and a newline. */
void text_line(FILE *out, int columns, const char *format, ...) PRINTF_LIKE(3, 4);

/* Returned by value, so that a call can stand in an argument list. */
struct word {
    char text[40];
};
struct word size_word(double bytes);       /* "512B", "1.5G": as options take them */
struct word duration_word(double seconds); /* "0.4s", "3m12s", "2d04h" */
struct word rate_word(double per_second);  /* "0.5", "120", "2.4M" */

/* Cells in aligned columns, under a row of headings. */
struct grid {
    const char *alignment; /* 'l' or 'r' for each column */
    json_t *cells;         /* strings, row by row */
};
#define GRID_MAX_COLUMNS 8

/* Takes one heading for each character of `alignment`. */
struct grid grid_new(const char *alignment, ...);
void grid_add(struct grid *grid, const char *format, ...) PRINTF_LIKE(2, 3);
/* "8.4M/16M", or without a limit "8.4M". */
void grid_add_bytes(struct grid *grid, double bytes, double limit);
/* Writes a blank line and the grid, unless it has only headings, and frees it. The widest columns
 * are cut to fit `columns`. */
void grid_finish(struct grid *grid, FILE *out, int columns);

#endif
