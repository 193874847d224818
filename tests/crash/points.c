/* Kills this process at the crash point whose ordinal or name is in $TSTAGE_CRASH_AT, and says its
 * name. */
#include <shm/word.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void shm_crash_point(const char *name)
{
    static long passed;
    const char *fatal = getenv("TSTAGE_CRASH_AT");
    if (!fatal || (++passed != strtol(fatal, NULL, 10) && strcmp(fatal, name) != 0))
        return;
    dprintf(STDOUT_FILENO, "crash %s\n", name);
    kill(getpid(), SIGKILL);
}
