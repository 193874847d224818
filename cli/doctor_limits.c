/* What is withheld from this process: cgroup limits and system calls. */
#include "doctor.h"
#include "text.h"

#include <platform/cgroup.h>
#include <platform/linux.h>
#include <platform/pages.h>
#include <platform/process.h>

#include <errno.h>
#include <linux/membarrier.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define SMALL_MEMORY_LIMIT (UINT64_C(1) << 30)

static void examine_hugetlb_limit(long long page, const char *resource)
{
    struct cgroup_limit limit = cgroup_hugetlb_limit((uint64_t)page);
    long long pool =
        page * read_number("/sys/kernel/mm/hugepages/hugepages-%lldkB/nr_hugepages", page / 1024);

    if (limit.bytes < (uint64_t)page && pool > 0) {
        char *file = shell_word(limit.file);
        finding(ADVICE, "cgroup", "the host has %s in pages of %s, but this cgroup may use none",
                size_word((double)pool).text, size_word((double)page).text);
        remedy("echo %lld | sudo tee %s  # in Kubernetes, request %s", pool, file, resource);
        free(file);
    } else if (limit.bytes != CGROUP_UNLIMITED) {
        finding(FINE, "cgroup", "pages of %s are limited to %s", size_word((double)page).text,
                size_word((double)limit.bytes).text);
    }
}

void examine_cgroups(void)
{
    struct cgroup_limit memory = cgroup_memory_limit();
    if (memory.bytes != CGROUP_UNLIMITED)
        finding(memory.bytes < SMALL_MEMORY_LIMIT ? ADVICE : FINE, "cgroup",
                "memory is limited to %s; by default a broker here maps half",
                size_word((double)memory.bytes).text);
    else
        finding(FINE, "cgroup", "memory is not limited");
    if (memory.bytes != CGROUP_UNLIMITED && cgroup_memory_counts_hugetlb())
        finding(FINE, "cgroup", "hugetlb pages count against that limit too");
    if (memory.bytes < SMALL_MEMORY_LIMIT) {
        char *file = shell_word(memory.file);
        remedy("echo 4G | sudo tee %s  # or docker run --memory 4g", file);
        free(file);
    }

    examine_hugetlb_limit(2LL << 20, "hugepages-2Mi");
    if (pages_transparent_size() == 512 << 20)
        examine_hugetlb_limit(512LL << 20, "hugepages-512Mi");
    examine_hugetlb_limit(1LL << 30, "hugepages-1Gi");
}

/* Makes the call with arguments that the kernel refuses or ignores. */
static bool call_exists(long call)
{
    return syscall(call, 0L, 0L, 0L, 0L, 0L, 0L) >= 0 ||
           (errno != EPERM && errno != EACCES && errno != ENOSYS);
}

static bool has_pidfds(long unused)
{
    (void)unused;
    return process_open(getpid()) >= 0;
}

static bool takes_advice(long advice)
{
    void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return madvise(page, 1, (int)advice) == 0;
}

static bool has_barrier(long command)
{
    long commands = syscall(SYS_membarrier, MEMBARRIER_CMD_QUERY, 0);
    return commands > 0 && commands & command;
}

static bool describes_peers(long option)
{
    int ends[2];
    socklen_t length = 0;
    return socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 &&
           (getsockopt(ends[0], SOL_SOCKET, (int)option, NULL, &length) == 0 || errno == ERANGE);
}

/* Some releases of gVisor answer with the credentials of whoever asks. */
static bool identifies_peers(long option)
{
    int ends[2], status = 1;
    pid_t maker = getpid(), asker = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) ? -1 : fork();
    if (asker == 0) {
        struct ucred peer;
        socklen_t length = sizeof(peer);
        _exit(getsockopt(ends[0], SOL_SOCKET, (int)option, &peer, &length) || peer.pid != maker);
    }
    return asker > 0 && waitpid(asker, &status, 0) == asker && status == 0;
}

struct facility {
    const char *name;
    bool (*works)(long argument);
    long argument;
    enum verdict verdict;
    const char *consequence, *remedy;
    bool has_workaround; /* the remedy helps even where no filter is to blame */
};

/* A filter may kill the caller, so a child tries it. */
static bool is_missing(const struct facility *facility)
{
    fflush(stdout);
    signal(SIGCHLD, SIG_DFL);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        _exit(!facility->works(facility->argument));
    }
    int status = 0;
    return child > 0 && waitpid(child, &status, 0) == child && status != 0;
}

#define ALLOW(calls)                                                                               \
    "docker run --security-opt seccomp=builtin ...  # systemd: SystemCallFilter=" calls
#define ALLOW_NUMA(call) "docker run --cap-add SYS_NICE ...  # systemd: SystemCallFilter=" call
#define OWN_BROKER "tstage run -- python train.py  # a broker for one job"

void examine_system_calls(void)
{
    static const struct facility facilities[] = {
        {"memfd_create", call_exists, SYS_memfd_create, PROBLEM, "tstage cannot make regions",
         ALLOW("memfd_create"), false},
        {"pidfd_open", has_pidfds, 0, ADVICE,
         "a death is noticed only when the client's socket closes", ALLOW("pidfd_open"), false},
        {"MADV_POPULATE_WRITE", takes_advice, MADV_POPULATE_WRITE, ADVICE,
         "memory grows more slowly, with a system call for each page",
         "sudo tstage-hugepages 8G  # fewer pages; or use Linux 5.14", true},
        {"membarrier", has_barrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, ADVICE,
         "each hand-off takes a mutex of its process", ALLOW("membarrier"), false},
        {"SO_PEERCRED", identifies_peers, SO_PEERCRED, ADVICE,
         "a broker takes all who reach its socket for its own user", OWN_BROKER, true},
        {"SO_PEERGROUPS", describes_peers, SO_PEERGROUPS, ADVICE,
         "only a client's primary group opens a container to it",
         "sg GROUP -c 'python train.py'  # make the container's group the primary one", true},
        {"mbind", call_exists, SYS_mbind, ADVICE, "tstage cannot bind memory to a node",
         ALLOW_NUMA("mbind"), false},
        {"get_mempolicy", call_exists, SYS_get_mempolicy, ADVICE,
         "tstage cannot see which node a page is on", ALLOW_NUMA("get_mempolicy"), false},
    };

    bool filtered = strcmp(read_field("Seccomp:", "/proc/self/status").text, "2") == 0;
    bool any_missing = false;
    for (const struct facility *each = facilities; each < facilities + COUNT_OF(facilities);
         each++) {
        if (is_missing(each)) {
            finding(each->verdict, filtered ? "seccomp" : "kernel", "%s is %s, so %s", each->name,
                    filtered ? "denied or missing" : "missing", each->consequence);
            remedy("%s", filtered || each->has_workaround ? each->remedy : NEWER_KERNEL);
            any_missing = true;
        }
    }
    if (!filtered)
        finding(FINE, "seccomp", "no filter");
    else if (!any_missing)
        finding(FINE, "seccomp", "the filter allows the memory and process calls that tstage uses");
}
