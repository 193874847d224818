#include "text.h"

#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#define ESCAPE_WIDTH 4
#define GRID_GAP 2

char *text_vformat(const char *format, va_list values)
{
    char *text;
    return allocated(vasprintf(&text, format, values) < 0 ? NULL : text);
}

char *text_format(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *text = text_vformat(format, values);
    va_end(values);
    return text;
}

/* wcwidth() passes the direction marks, which would reorder the rest of the line. */
static bool changes_direction(wchar_t c)
{
    return c == 0x061c || c == 0x200e || c == 0x200f || (c >= 0x202a && c <= 0x202e) ||
           (c >= 0x2066 && c <= 0x2069);
}

/* Writes, unless `out` is NULL, as many characters as fit, and returns their width. */
static int emit(FILE *out, const char *text, int columns)
{
    int used = 0;
    for (const char *end = text + strlen(text); text < end;) {
        wchar_t c;
        size_t length = mbrtowc(&c, text, (size_t)(end - text), &(mbstate_t){0});
        bool visible = length <= MB_LEN_MAX && wcwidth(c) >= 0 && !changes_direction(c);
        int width = visible ? wcwidth(c) : ESCAPE_WIDTH;
        if (width > columns - used)
            break;
        if (out && visible)
            fwrite(text, 1, length, out);
        else if (out)
            fprintf(out, "\\x%02x", (unsigned char)*text);
        used += width;
        text += visible ? length : 1;
    }
    return used;
}

int text_width(const char *text)
{
    return emit(NULL, text, TEXT_UNLIMITED);
}

int text_print(FILE *out, const char *text, int columns)
{
    if (text_width(text) <= columns)
        return emit(out, text, columns);
    int used = emit(out, text, columns - 1);
    fputc('~', out);
    return used + 1;
}

void text_line(FILE *out, int columns, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *line = text_vformat(format, values);
    va_end(values);

    text_print(out, line, columns);
    fputc('\n', out);
    free(line);
}

/* Three significant digits at most, and no ".0". */
static struct word scaled_word(double value, double step, const char *const *units)
{
    while (value >= 999.5 && units[1]) {
        value /= step;
        units++;
    }
    struct word word;
    long long tenths = value < 10 ? (long long)(value * 10 + 0.5) : 0;
    snprintf(word.text, sizeof(word.text), "%.*f%s", tenths % 10 ? 1 : 0, value, *units);
    return word;
}

struct word size_word(double bytes)
{
    return scaled_word(bytes, 1024, (const char *const[]){"B", "K", "M", "G", "T", "P", "E", NULL});
}

struct word rate_word(double per_second)
{
    return scaled_word(per_second, 1000, (const char *const[]){"", "k", "M", "G", NULL});
}

struct word duration_word(double seconds)
{
    struct word word;
    long long s = (long long)seconds;
    if (s < 60)
        snprintf(word.text, sizeof(word.text), "%.1fs", seconds);
    else if (s < 3600)
        snprintf(word.text, sizeof(word.text), "%lldm%02llds", s / 60, s % 60);
    else if (s < 86400)
        snprintf(word.text, sizeof(word.text), "%lldh%02lldm", s / 3600, s / 60 % 60);
    else
        snprintf(word.text, sizeof(word.text), "%lldd%02lldh", s / 86400, s / 3600 % 24);
    return word;
}

struct grid grid_new(const char *alignment, ...)
{
    struct grid grid = {.alignment = alignment, .cells = allocated(json_array())};
    va_list headings;
    va_start(headings, alignment);
    for (const char *column = alignment; *column; column++)
        grid_add(&grid, "%s", va_arg(headings, const char *));
    va_end(headings);
    return grid;
}

void grid_add(struct grid *grid, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *cell = text_vformat(format, values);
    va_end(values);

    json_array_append_new(grid->cells, allocated(json_string_nocheck(cell)));
    free(cell);
}

static void grid_fit(const struct grid *grid, int columns, int *widths)
{
    size_t count = strlen(grid->alignment);
    int total = GRID_GAP * ((int)count - 1);
    for (size_t i = 0; i < json_array_size(grid->cells); i++) {
        int growth =
            text_width(json_string_value(json_array_get(grid->cells, i))) - widths[i % count];
        if (growth > 0) {
            widths[i % count] += growth;
            total += growth;
        }
    }
    for (; total > columns; total--) {
        int *widest = widths;
        for (size_t i = 1; i < count; i++)
            if (widths[i] > *widest)
                widest = &widths[i];
        if (*widest == 1)
            break;
        --*widest;
    }
}

void grid_finish(struct grid *grid, FILE *out, int columns)
{
    size_t count = strlen(grid->alignment);
    if (json_array_size(grid->cells) > count) {
        int widths[GRID_MAX_COLUMNS] = {0};
        grid_fit(grid, columns, widths);
        fputc('\n', out);
        for (size_t i = 0; i < json_array_size(grid->cells); i++) {
            const char *cell = json_string_value(json_array_get(grid->cells, i));
            size_t column = i % count;
            int room = widths[column];
            if (grid->alignment[column] == 'r' && text_width(cell) < room)
                room -= fprintf(out, "%*s", room - text_width(cell), "");
            room -= text_print(out, cell, room);
            if (column + 1 < count)
                fprintf(out, "%*s", room + GRID_GAP, "");
            else
                fputc('\n', out);
        }
    }
    json_decref(grid->cells);
}

void grid_add_bytes(struct grid *grid, double bytes, double limit)
{
    grid_add(grid, "%s%s%s", size_word(bytes).text, limit > 0 ? "/" : "",
             limit > 0 ? size_word(limit).text : "");
}
