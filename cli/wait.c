#include "reading.h"
#include "text.h"

#include <stdlib.h>

#define POLL_NS (50 * NS_PER_MS)

/* Only the broker can say: in a user namespace, our uid is not the one that it sees. Returns a
 * library status. The caller frees the name. */
static int find_own_container(const struct tstage_connect_opts *opts, char **name)
{
    tstage_client *client = NULL;
    int status = tstage_connect(opts, &client);
    if (status == TSTAGE_OK)
        *name = text_format("%s", tstage_client_container(client));
    tstage_close(client);
    return status;
}

/* Returns a library status. With TSTAGE_OK, *found tells whether the object, if any, exists. */
static int look(const struct tstage_connect_opts *opts, const char *object, bool *found)
{
    struct reading reading = {0};
    int status = reading_take(opts, &reading);
    *found = status == TSTAGE_OK && (!object || reading_object(&reading, opts->container, object));
    reading_free(&reading);
    return status;
}

static int wait_main(const struct arguments *args)
{
    struct tstage_connect_opts opts = connect_options(args);
    int64_t timeout = option_duration_ns(args, OPT_TIMEOUT, TSTAGE_FOREVER);
    int64_t start = now_ns();
    const char *object = args->operand_count ? args->operands[0] : NULL;
    /* No request carries the name, so one that can never exist would be awaited for ever. */
    if (object && tstage_name_check(object, false) != TSTAGE_OK)
        return conclude(TSTAGE_INVALID_ARGUMENT);
    if (object)
        opts.container = named_container(args);
    opts.timeout_ns = 1; /* one attempt: the loop below does the waiting */

    char *own_container = NULL;
    int code = EXIT_TIMEOUT;
    for (;; sleep_ns(POLL_NS)) {
        int status = TSTAGE_OK;
        bool found = false;
        if (object && !opts.container) {
            status = find_own_container(&opts, &own_container);
            opts.container = own_container;
        }
        if (status == TSTAGE_OK)
            status = look(&opts, object, &found);
        bool may_appear = status == TSTAGE_OK || status == TSTAGE_NOT_FOUND ||
                          status == TSTAGE_UNAVAILABLE || status == TSTAGE_TIMEOUT;
        if (found || !may_appear) {
            code = conclude(status);
            break;
        }
        if (timeout != TSTAGE_FOREVER && now_ns() - start >= timeout) {
            if (status == TSTAGE_OK)
                complain("timed out: container '%s' has no '%s'", opts.container, object);
            else
                complain("timed out: %s", tstage_last_error());
            break;
        }
    }
    free(own_container);
    return code;
}

const struct verb wait_verb = {
    .name = "wait",
    .synopsis = "[NAME]",
    .summary = "Wait until the broker answers, or a container or object exists",
    .details = "With NAME, waits for that object; with only --container, for that container.\n"
               "$TSTAGE_CONTAINER only says where NAME is.\n",
    .options =
        (const struct option_use[]){
            {OPT_TIMEOUT, "give up with status 124 (default: never)"},
            USE_CONTAINER,
            USE_SOCKET,
            {0},
        },
    .max_operands = 1,
    .main = wait_main,
};
