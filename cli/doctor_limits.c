/* What is withheld from this process: cgroup limits and system calls. */
#include "doctor.h"
#include "text.h"

#include <platform/cgroup.h>

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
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
    if (memory.bytes < SMALL_MEMORY_LIMIT) {
        char *file = shell_word(memory.file);
        remedy("echo 4G | sudo tee %s  # or docker run --memory 4g", file);
        free(file);
    }

    examine_hugetlb_limit(2LL << 20, "hugepages-2Mi");
    examine_hugetlb_limit(1LL << 30, "hugepages-1Gi");
}

/* Makes the call with arguments that the kernel refuses or ignores. A filter may kill the caller,
 * so a child does it. */
static bool is_denied(long call)
{
    fflush(stdout);
    signal(SIGCHLD, SIG_DFL);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        long result = syscall(call, 0L, 0L, 0L, 0L, 0L, 0L);
        _exit(result < 0 && (errno == EPERM || errno == EACCES || errno == ENOSYS));
    }
    int status = 0;
    return child > 0 && waitpid(child, &status, 0) == child && status != 0;
}

void examine_seccomp(void)
{
    static const struct {
        const char *name;
        long number;
        enum verdict verdict;
        const char *purpose, *remedy;
    } calls[] = {
        {"memfd_create", SYS_memfd_create, PROBLEM, "make regions",
         "docker run --security-opt seccomp=builtin ..."},
        {"pidfd_open", SYS_pidfd_open, PROBLEM, "notice that a process died",
         "docker run --security-opt seccomp=builtin ..."},
        {"mbind", SYS_mbind, ADVICE, "bind memory to a node", "docker run --cap-add SYS_NICE ..."},
        {"get_mempolicy", SYS_get_mempolicy, ADVICE, "see which node a page is on",
         "docker run --cap-add SYS_NICE ..."},
    };

    if (strcmp(read_field("Seccomp:", "/proc/self/status").text, "2") != 0) {
        finding(FINE, "seccomp", "no filter");
        return;
    }
    bool any_denied = false;
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        if (is_denied(calls[i].number)) {
            finding(calls[i].verdict, "seccomp", "%s is denied, so tstage cannot %s", calls[i].name,
                    calls[i].purpose);
            remedy("%s  # systemd: SystemCallFilter=%s", calls[i].remedy, calls[i].name);
            any_denied = true;
        }
    }
    if (!any_denied)
        finding(FINE, "seccomp", "the filter allows the memory and process calls that tstage uses");
}
