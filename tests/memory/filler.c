/* filler SIZE: fills a tensor, and prints the container's status as JSON, a NUL, and then the
 * kernel's own account of this process's mappings. */
#include "../support/must.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    uint64_t bytes = 0;
    tstage_client *client = NULL;
    tstage_tensor *tensor = NULL;
    char *status = NULL;
    must(tstage_size_parse(argc == 2 ? argv[1] : "", &bytes));
    must(tstage_connect(NULL, &client));
    struct tstage_spec spec = {TSTAGE_UINT8, 1, {(int64_t)bytes}};
    must(tstage_tensor_alloc(client, &spec, NULL, &tensor));
    memset(tstage_tensor_data(tensor), 1, bytes);
    must(tstage_client_status(client, &status));
    printf("%s%c", status, 0);
    free(status);

    FILE *smaps = fopen("/proc/self/smaps", "re");
    if (!smaps)
        return EXIT_FAILURE;
    for (int byte; (byte = getc(smaps)) != EOF;)
        putchar(byte);
    fclose(smaps);
    tstage_tensor_release(tensor);
    tstage_close(client);
    return EXIT_SUCCESS;
}
