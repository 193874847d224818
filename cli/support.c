#include "cli.h"
#include "text.h"

#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

void complain(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *message = text_vformat(format, values);
    va_end(values);

    fflush(stdout);
    fputs("tstage: ", stderr);
    text_print(stderr, message, TEXT_UNLIMITED);
    fputc('\n', stderr);
    free(message);
}

int conclude(int status)
{
    if (status == TSTAGE_OK)
        return EXIT_SUCCESS;
    complain("%s", tstage_last_error());
    switch (status) {
    case TSTAGE_INVALID_ARGUMENT:
        return EXIT_USAGE;
    case TSTAGE_UNAVAILABLE:
        return EXIT_UNAVAILABLE;
    case TSTAGE_NOT_FOUND:
        return EXIT_NOT_FOUND;
    case TSTAGE_ALREADY_EXISTS:
        return EXIT_ALREADY_EXISTS;
    case TSTAGE_PERMISSION_DENIED:
        return EXIT_PERMISSION_DENIED;
    case TSTAGE_RESOURCE_EXHAUSTED:
        return EXIT_RESOURCE_EXHAUSTED;
    case TSTAGE_DATA_LOSS:
        return EXIT_DATA_LOSS;
    case TSTAGE_TIMEOUT:
        return EXIT_TIMEOUT;
    default:
        return EXIT_FAILURE;
    }
}

void *allocated(void *pointer)
{
    if (!pointer) {
        fputs("tstage: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return pointer;
}

int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

struct timespec timespec_of(int64_t ns)
{
    if (ns < 0)
        ns = 0;
    return (struct timespec){.tv_sec = ns / NS_PER_S, .tv_nsec = ns % NS_PER_S};
}

void sleep_ns(int64_t ns)
{
    struct timespec span = timespec_of(ns);
    nanosleep(&span, NULL);
}
