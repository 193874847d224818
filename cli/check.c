#include "reading.h"
#include "text.h"

#include <stdlib.h>

static int check_container(struct tstage_connect_opts opts, const char *name)
{
    tstage_client *client = NULL;
    opts.container = name;
    int status = tstage_connect(&opts, &client);
    if (status == TSTAGE_OK)
        status = tstage_check(client, opts.timeout_ns);
    text_line(stdout, TEXT_UNLIMITED, "%s: %s", name,
              status == TSTAGE_OK          ? "ok"
              : status == TSTAGE_DATA_LOSS ? "damaged"
                                           : "not checked");
    int code = conclude(status);
    tstage_close(client);
    return code;
}

static int check_main(const struct arguments *args)
{
    struct tstage_connect_opts opts = connect_options(args);
    struct reading reading = {0};
    int code = conclude(reading_take(&opts, &reading));
    if (code == EXIT_SUCCESS && json_object_size(reading.containers) == 0)
        puts("no containers: ok");

    const char *name;
    json_t *container;
    json_object_foreach (reading.containers, name, container) {
        int outcome = check_container(opts, name);
        if (code == EXIT_SUCCESS || outcome == EXIT_DATA_LOSS)
            code = outcome;
    }
    reading_free(&reading);
    return code;
}

const struct verb check_verb = {
    .name = "check",
    .synopsis = "",
    .summary = "Verify every shared structure",
    .details = "It pauses hand-offs a few milliseconds at a time.\n"
               "Exits with 8 if one is damaged.\n",
    .options =
        (const struct option_use[]){
            USE_ONE_CONTAINER,
            USE_SOCKET,
            {OPT_TIMEOUT, "how long to wait for broker and locks (default: 5)"},
            {0},
        },
    .main = check_main,
};
