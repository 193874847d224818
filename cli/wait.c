#include "reading.h"
#include "text.h"

#include <stdlib.h>
#include <unistd.h>

#define POLL_NS (50 * NS_PER_MS)
#define PATIENCE_NS NS_PER_S

/* The container that tstage_connect() would choose. Connecting to find out would create it, and
 * spoil the `tstage create container` that is being waited for. The caller frees the name. */
static char *default_container(void)
{
    const char *name = getenv("TSTAGE_CONTAINER");
    return name && *name ? text_format("%s", name) : text_format("user-%u", geteuid());
}

/* A library status: NOT_FOUND until what is waited for exists. */
static int look(const struct tstage_connect_opts *opts, const char *object)
{
    struct reading reading = {0};
    int status = reading_take(opts, &reading);
    if (status == TSTAGE_OK && object && !reading_object(&reading, opts->container, object))
        status = TSTAGE_NOT_FOUND;
    reading_free(&reading);
    return status;
}

static int wait_main(const struct arguments *args)
{
    struct tstage_connect_opts opts = connect_options(args);
    int64_t timeout = option_duration_ns(args, OPT_TIMEOUT, TSTAGE_FOREVER);
    int64_t start = now_ns();
    const char *object = args->operand_count ? args->operands[0] : NULL;
    char *own_container = default_container();
    if (object && !opts.container)
        opts.container = own_container;
    if (opts.timeout_ns > PATIENCE_NS)
        opts.timeout_ns = PATIENCE_NS;

    int status, code = EXIT_TIMEOUT;
    for (;;) {
        status = look(&opts, object);
        if (status != TSTAGE_NOT_FOUND && status != TSTAGE_UNAVAILABLE &&
            status != TSTAGE_TIMEOUT) {
            code = conclude(status);
            break;
        }
        if (timeout != TSTAGE_FOREVER && now_ns() - start >= timeout) {
            if (status == TSTAGE_NOT_FOUND && object)
                complain("timed out: container '%s' has no '%s'", opts.container, object);
            else
                complain("timed out: %s", tstage_last_error());
            break;
        }
        sleep_ns(POLL_NS);
    }
    free(own_container);
    return code;
}

const struct verb wait_verb = {
    .name = "wait",
    .synopsis = "[NAME]",
    .summary = "Wait until the broker answers, or a container or object exists",
    .details = "With NAME, waits for that object; with only --container, for that container.\n",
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
