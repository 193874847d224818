#include "keeper.h"
#include "text.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define GRACE_NS (5 * NS_PER_S)
#define PARENT_DIED SIGRTMIN

static const int relayed[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
static bool typed_interrupt;

/* Blocks the signals that relay_until_exit() takes, and returns them. */
static sigset_t block_signals(sigset_t *previous)
{
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(relayed); i++)
        sigaddset(&set, relayed[i]);
    sigaddset(&set, SIGCHLD);
    sigaddset(&set, PARENT_DIED);
    sigprocmask(SIG_BLOCK, &set, previous);
    return set;
}

/* Forks a child that has the signal mask `mask` and is killed when this process dies. */
static pid_t fork_dependant(const sigset_t *mask)
{
    signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, no status could be had */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t parent = getpid();
    pid_t child = fork();
    if (child < 0)
        complain("cannot start a process: %m");
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != parent)
            _exit(EXIT_NOT_STARTED);
        sigprocmask(SIG_SETMASK, mask, NULL);
    }
    return child;
}

/* Reaps the children that have ended, signals the others, and returns whether there were any. */
static bool signal_children(int number, pid_t bystander)
{
    FILE *list = fopen("/proc/thread-self/children", "re");
    bool found = false;
    char *word = NULL;
    size_t capacity = 0;
    while (list && getdelim(&word, &capacity, ' ', list) > 0) {
        pid_t child = (pid_t)strtol(word, NULL, 10);
        pid_t ended = child > 0 && child != bystander ? waitpid(child, NULL, WNOHANG) : -1;
        if (ended > 0 || (ended == 0 && kill(child, number) == 0))
            found = true;
        if (ended > 0)
            raise(SIGCHLD); /* look again at once: its children are ours now */
    }
    free(word);
    if (list)
        fclose(list);
    return found;
}

/* Works down the tree: the children of each process that ends become this one's. */
static void end_descendants(int64_t grace_ns, pid_t bystander)
{
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    int64_t deadline = now_ns() + grace_ns;
    for (;;) {
        int64_t left = deadline - now_ns();
        if (!signal_children(left > 0 ? SIGTERM : SIGKILL, bystander))
            return;
        struct timespec pause = timespec_of(left > 0 ? left : NS_PER_S);
        sigtimedwait(&child_ended, NULL, &pause);
    }
}

struct ending {
    int status;       /* as from waitpid() */
    bool interrupted; /* Ctrl-C was typed */
    bool abandoned;   /* this process's parent died, and the child was killed for that */
};

static struct ending relay_until_exit(pid_t child, const sigset_t *signals, pid_t bystander)
{
    struct ending ending = {0};
    for (;;) {
        siginfo_t info;
        int number = sigwaitinfo(signals, &info);
        if (number == SIGCHLD) {
            /* Adopted orphans are reaped too, up to a bystander, whose status is its owner's. */
            while (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0 &&
                   info.si_pid != bystander && info.si_pid != child)
                waitpid(info.si_pid, NULL, 0);
            if (waitpid(child, &ending.status, WNOHANG) == child)
                return ending;
        } else if (number == PARENT_DIED) {
            ending.abandoned = true;
            kill(child, SIGKILL);
        } else if ((number == SIGINT || number == SIGQUIT) && info.si_code == SI_KERNEL) {
            ending.interrupted = number == SIGINT; /* the terminal has told the whole group */
        } else if (number > 0) {
            kill(child, number);
        }
    }
}

static int shell_status(int status)
{
    return WIFSIGNALED(status) ? EXIT_SIGNALED + WTERMSIG(status) : WEXITSTATUS(status);
}

int keeper_start(int (*body)(const struct arguments *), const struct arguments *args,
                 pid_t bystander)
{
    sigset_t original;
    sigset_t signals = block_signals(&original);
    pid_t keeper = fork_dependant(&original);
    if (keeper < 0)
        return EXIT_NOT_STARTED;
    if (keeper == 0)
        _exit(body(args));

    struct ending ending = relay_until_exit(keeper, &signals, bystander);
    /* A signal that is relayed ends the keeper only before the command has started. */
    if (WIFSIGNALED(ending.status) && !sigismember(&signals, WTERMSIG(ending.status)))
        end_descendants(0, bystander);
    int code = shell_status(ending.status);
    typed_interrupt = ending.interrupted && code == EXIT_SIGNALED + SIGINT;
    return code;
}

int keeper_finish(int code)
{
    if (typed_interrupt) {
        sigset_t interrupt;
        sigemptyset(&interrupt);
        sigaddset(&interrupt, SIGINT);
        raise(SIGINT);
        sigprocmask(SIG_UNBLOCK, &interrupt, NULL);
    }
    return code;
}

int keeper_run(char **command, bool *killed)
{
    sigset_t original;
    sigset_t signals = block_signals(&original);
    prctl(PR_SET_PDEATHSIG, PARENT_DIED);
    *killed = false;
    pid_t child = fork_dependant(&original);
    if (child < 0)
        return EXIT_NOT_STARTED;
    if (child == 0) {
        execvp(command[0], command);
        int code = errno == ENOENT ? EXIT_NO_SUCH_COMMAND : EXIT_CANNOT_EXECUTE;
        complain("cannot run '%s': %m", command[0]);
        _exit(code);
    }

    /* Out of the group, the keeper survives a SIGKILL that is sent to all of it. */
    setpgid(0, 0);
    struct ending ending = relay_until_exit(child, &signals, 0);
    *killed = ending.abandoned || WIFSIGNALED(ending.status);
    if (*killed)
        end_descendants(ending.abandoned ? 0 : GRACE_NS, 0);
    return shell_status(ending.status);
}
