#include "broker.h"

#include <stdarg.h>
#include <stdio.h>

void note(const char *format, ...)
{
    char line[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    fprintf(stderr, "tstaged: %s\n", line);
}

bool give_up(const char *format, ...)
{
    char line[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    if (broker.options.private_fd >= 0)
        dprintf(broker.options.private_fd, "%c%s", SHM_NOT_STARTED, line);
    else
        note("%s", line);
    return false;
}

int refuse(struct answer *answer, int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(answer->reply.error, sizeof(answer->reply.error), format, arguments);
    va_end(arguments);
    answer->reply.status = status;
    return status;
}
