/* Kills this process at the crash point whose ordinal or name is in $TSTAGE_CRASH_AT, and says its
 * name. With $TSTAGE_CRASH_STOPS it only stops there. */
#include <shm/word.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A survey's points come as often as the status is polled, so they have ordinals of their own,
 * which are written as negative numbers. */
void shm_crash_point(const char *name)
{
    static long passed, passed_in_surveys;
    long ordinal =
        strncmp(name, "survey.", strlen("survey.")) == 0 ? --passed_in_surveys : ++passed;
    const char *fatal = getenv("TSTAGE_CRASH_AT");
    if (!fatal || (ordinal != strtol(fatal, NULL, 10) && strcmp(fatal, name) != 0))
        return;
    dprintf(STDOUT_FILENO, "crash %s\n", name);
    kill(getpid(), getenv("TSTAGE_CRASH_STOPS") ? SIGSTOP : SIGKILL);
}
