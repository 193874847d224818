#include "signals.h"
#include "departure.h"
#include "log.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

static bool heeds(const struct broker *broker, pid_t sender)
{
    if (broker->options.private_fd >= 0)
        return sender == broker->options.parent;
    return !broker->options.stay_for_clients || !any_member(broker);
}

static void take_signal(struct watch *watch)
{
    struct signalfd_siginfo info;
    if (read(watch->fd, &info, sizeof(info)) == sizeof(info) &&
        heeds(OWNER_OF(watch, struct signals, watch)->broker, (pid_t)info.ssi_pid))
        watch->loop->stopping = true;
}

bool signals_watch(struct signals *signals, struct broker *broker)
{
    sigset_t ending;
    sigemptyset(&ending);
    sigaddset(&ending, SIGINT);
    sigaddset(&ending, SIGTERM);
    /* A blocked signal is delivered even if nohup has had it ignored. */
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) < 0 || hangup.sa_handler != SIG_IGN)
        sigaddset(&ending, SIGHUP);

    sigset_t blocked = ending;
    if (broker->options.private_fd >= 0 || broker->options.stay_for_clients) {
        sigfillset(&blocked);
        /* A fault whose signal is blocked kills the process without running the handler. */
        sigdelset(&blocked, SIGBUS);
        sigdelset(&blocked, SIGSEGV);
    }
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTTOU, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    signals->broker = broker;
    int fd = signalfd(-1, &ending, SFD_CLOEXEC | SFD_NONBLOCK);
    return watch_start(&broker->loop, &signals->watch, fd, take_signal) ||
           give_up("cannot watch for signals: %s", strerror(errno));
}
