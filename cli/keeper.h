/* Runs a user's command so that no part of it is left behind when tstage is killed.
 *
 * Two processes watch each other: the one that the user started, and its child the keeper, which is
 * the command's parent. Both adopt orphans, so whichever survives can find every process of the
 * command and kill it. A mutex that the keeper holds is therefore freed only after they are gone.
 * The command stays in the user's process group, where the terminal's signals reach it directly. */
#ifndef TSTAGE_CLI_KEEPER_H
#define TSTAGE_CLI_KEEPER_H

#include "cli.h"

#include <sys/types.h>

/* Calls `body` in the keeper, passes signals on to it, and returns its exit code. `bystander` is a
 * child of the caller that is no part of the command, or 0. */
int keeper_start(int (*body)(const struct arguments *), const struct arguments *args,
                 pid_t bystander);

/* Returns `code`, unless Ctrl-C ended the command: then this process dies of SIGINT too, which is
 * what makes a calling script stop. */
int keeper_finish(int code);

/* In the keeper: runs the command and returns its status as a shell would. `killed` tells whether
 * a signal ended it, in which case the processes that it started have been ended too. */
int keeper_run(char **command, bool *killed);

#endif
