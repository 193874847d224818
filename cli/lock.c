#include "keeper.h"

#include <stdlib.h>

static int run_locked(const struct arguments *args, bool owner_died, bool *killed)
{
    if (owner_died)
        complain("the last holder of '%s' died with it locked", args->operands[0]);
    if (setenv("TSTAGE_OWNER_DIED", owner_died ? "1" : "0", 1) != 0) {
        complain("cannot set TSTAGE_OWNER_DIED: %m");
        return EXIT_NOT_STARTED;
    }
    return keeper_run(args->command, killed);
}

static int lock_and_run(const struct arguments *args)
{
    struct tstage_connect_opts opts = connect_options(args);
    int64_t timeout = option_duration_ns(args, OPT_TIMEOUT, TSTAGE_FOREVER);
    int64_t start = now_ns();
    tstage_client *client = NULL;
    tstage_object *mutex = NULL;
    tstage_lock *lock = NULL;

    int status = tstage_connect(&opts, &client);
    if (status == TSTAGE_OK)
        status = tstage_mutex_open(client, args->operands[0], NULL, &mutex);
    if (timeout != TSTAGE_FOREVER) {
        int64_t spent = now_ns() - start;
        timeout = spent < timeout ? timeout - spent : 0;
    }
    if (status == TSTAGE_OK)
        status = tstage_mutex_lock(mutex, timeout, &lock);

    int code = conclude(status);
    bool killed = false;
    if (status == TSTAGE_OK)
        code = run_locked(args, tstage_lock_owner_died(lock), &killed);
    else if (code != EXIT_TIMEOUT)
        code = EXIT_NOT_STARTED;

    /* A killed command may have left its work half done. Exiting with the lock held tells the
     * next holder so. */
    if (!killed) {
        tstage_lock_release(lock);
        tstage_object_close(mutex);
        tstage_close(client);
    }
    return code;
}

static int lock_main(const struct arguments *args)
{
    return keeper_finish(keeper_start(lock_and_run, args, 0));
}

const struct verb lock_verb = {
    .name = "lock",
    .synopsis = "NAME -- CMD...",
    .summary = "Run a command while holding a mutex, which is created if needed",
    .details = "CMD sees TSTAGE_OWNER_DIED=1 if the last holder died or its command was killed,\n"
               "and 0 otherwise. If tstage is killed, so is CMD with all that it started.\n"
               "Exits with CMD's status, 128+N if signal N ended it, 124 on a timeout, 125 on\n"
               "another failure to lock, 126 if CMD cannot be run and 127 if it was not found.\n",
    .options =
        (const struct option_use[]){
            {OPT_TIMEOUT, "how long to wait for the mutex (default: for ever)"},
            USE_CONTAINER,
            USE_SOCKET,
            {0},
        },
    .min_operands = 1,
    .max_operands = 1,
    .takes_command = true,
    .main = lock_main,
};
