/* Starting and stopping a broker that belongs to this process. */
#include "error.h"

#include <shm/message.h>
#include <shm/sync.h>

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define REPORT_FD 3
#define MAX_ARGUMENTS 64
#define EXIT_USAGE 2
#define STOP_GRACE (10 * SHM_SECOND)
#define STOP_REPEAT_MS 50

struct tstage_broker {
    pid_t starter;
    pid_t pid;
    int pidfd;
    char report[1280]; /* see SHM_STARTED */
};

/* Returns 0 or an errno. */
static int spawn(const struct tstage_broker_opts *options, int report_fd, pid_t *pid)
{
    char private_option[48];
    snprintf(private_option, sizeof(private_option), "--private=%d:%d", getpid(), REPORT_FD);
    const char *arguments[MAX_ARGUMENTS + 3] = {options->program, private_option};
    for (size_t i = 0; options->args && options->args[i]; i++) {
        if (i == MAX_ARGUMENTS)
            return E2BIG;
        arguments[i + 2] = options->args[i];
    }

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    /* Each of these can run out of memory. */
    bool listed =
        posix_spawn_file_actions_adddup2(&files, report_fd, REPORT_FD) == 0 &&
        posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0) == 0 &&
        posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0) == 0;
    /* In a group of its own, Ctrl-C does not take it from a job that is still cleaning up. */
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    /* Nor does a signal to the whole job, in the moment before the broker sets its own mask. */
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_setsigmask(&attributes, &all);
    int cause = listed ? posix_spawnp(pid, options->program, &files, &attributes,
                                      (char *const *)arguments, environ)
                       : ENOMEM;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return cause;
}

/* The pipe alone could be kept open by a child that another thread has forked. */
static void await_report(tstage_broker *broker, int pipe_fd)
{
    struct pollfd watched[] = {{.fd = pipe_fd, .events = POLLIN},
                               {.fd = broker->pidfd, .events = POLLIN}};
    while (poll(watched, 2, -1) < 0 && (errno == EINTR || errno == ENOMEM))
        ;
    ssize_t length = read(pipe_fd, broker->report, sizeof(broker->report) - 1);
    broker->report[length > 0 ? length : 0] = '\0';
}

/* Returns its exit status, or 0 if a signal ended it or the application has reaped it itself. */
static int reap(const tstage_broker *broker)
{
    siginfo_t info = {0};
    while (waitid(P_PIDFD, (id_t)broker->pidfd, &info, WEXITED) < 0 && errno == EINTR)
        ;
    return info.si_code == CLD_EXITED ? info.si_status : 0;
}

static void send_signal(const tstage_broker *broker, int signal_number)
{
    syscall(SYS_pidfd_send_signal, broker->pidfd, signal_number, NULL, 0);
}

static void discard(tstage_broker *broker)
{
    if (broker->pidfd >= 0)
        close(broker->pidfd);
    free(broker);
}

int tstage_broker_start(const struct tstage_broker_opts *opts, tstage_broker **out)
{
    struct tstage_broker_opts options;
    if (read_options(&options, sizeof(options), opts) != TSTAGE_OK)
        return TSTAGE_INVALID_ARGUMENT;
    options.program = options.program ? options.program : "tstaged";
    tstage_broker *broker = calloc(1, sizeof(*broker));
    int ends[2];
    if (!broker || pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) {
        free(broker);
        return fail(TSTAGE_RESOURCE_EXHAUSTED, "cannot start a broker: %s", strerror(errno));
    }
    broker->starter = getpid();
    int cause = spawn(&options, ends[1], &broker->pid);
    close(ends[1]);
    broker->pidfd = cause ? -1 : (int)syscall(SYS_pidfd_open, broker->pid, 0);
    if (!cause && broker->pidfd < 0) {
        cause = errno;
        kill(broker->pid, SIGTERM);
        waitpid(broker->pid, NULL, 0);
    }
    if (!cause)
        await_report(broker, ends[0]);
    close(ends[0]);

    if (broker->report[0] == SHM_STARTED) {
        *out = broker;
        return TSTAGE_OK;
    }
    if (!cause && !broker->report[0])
        send_signal(broker, SIGKILL);
    int status =
        !cause && reap(broker) == EXIT_USAGE ? TSTAGE_INVALID_ARGUMENT : TSTAGE_UNAVAILABLE;
    set_error("cannot start %s: %s", shm_quote(options.program).text,
              cause               ? strerror(cause)
              : broker->report[0] ? broker->report + 1
                                  : "it ended without listening");
    discard(broker);
    return status;
}

const char *tstage_broker_socket(const tstage_broker *broker)
{
    return broker->report + 1;
}

int tstage_broker_pid(const tstage_broker *broker)
{
    return broker->pid;
}

void tstage_broker_stop(tstage_broker *broker)
{
    if (!broker)
        return;
    /* A child leaves even the descriptor alone: it may have closed it, and reused the number. */
    if (broker->starter != getpid()) {
        free(broker);
        return;
    }
    /* Repeated, because ours is lost if another process's SIGTERM, which it ignores, is pending. */
    struct pollfd ended = {.fd = broker->pidfd, .events = POLLIN};
    int64_t deadline = shm_now() + STOP_GRACE;
    do {
        send_signal(broker, SIGTERM);
        send_signal(broker, SIGCONT);
    } while (poll(&ended, 1, STOP_REPEAT_MS) <= 0 && shm_now() < deadline);
    send_signal(broker, SIGKILL);
    reap(broker);
    discard(broker);
}
