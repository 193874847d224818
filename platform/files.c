#include <platform/files.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

uint64_t file_number(const char *folder, const char *name, const char *key, uint64_t otherwise)
{
    char line[PATH_MAX + 64];
    snprintf(line, sizeof(line), "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file)
        return otherwise;
    uint64_t number = otherwise;
    while (fgets(line, sizeof(line), file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *end;
        uint64_t found = strtoull(line + strlen(key), &end, 10);
        if (end != line + strlen(key))
            number = found;
        break;
    }
    fclose(file);
    return number;
}
