/* What is withheld from this process: cgroup limits and system calls. */
#include "doctor.h"
#include "text.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CGROUP_FOLDER "/sys/fs/cgroup"
#define NO_LIMIT (1LL << 62) /* cgroup v1 writes "no limit" as a number above this */
#define SMALL_MEMORY_LIMIT (1LL << 30)

struct limit {
    long long bytes;
    char *file; /* the one that sets it, as a shell word; NULL if there is no limit */
};

/* Lowers `limit` to what the file `name` says in the cgroup `group` or in any above it. A
 * container that sees only the end of the path finds its own files at the top. */
static void tighten(struct limit *limit, const char *mount, const char *group, const char *name)
{
    for (int length = strcmp(group, "/") == 0 ? 0 : (int)strlen(group); length >= 0; length--) {
        if (group[length] != '/' && group[length] != '\0')
            continue;
        char *file = text_format("%s%.*s/%s", mount, length, group, name);
        long long bytes = read_number("%s", file);
        if (bytes >= 0 && bytes < limit->bytes) {
            free(limit->file);
            *limit = (struct limit){bytes, shell_word(file)};
        }
        free(file);
    }
}

/* The caller frees the limit's file. */
static struct limit find_limit(const char *controller, const char *v1_name, const char *v2_name)
{
    struct limit limit = {.bytes = NO_LIMIT};
    char *v1_mount = text_format(CGROUP_FOLDER "/%s", controller);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char *line = NULL;
    size_t capacity = 0;
    while (groups && getline(&line, &capacity, groups) > 0) {
        char *group = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (group && strcmp(controllers, controller) == 0) {
            tighten(&limit, v1_mount, group, v1_name);
        } else if (group && !*controllers) {
            tighten(&limit, CGROUP_FOLDER, group, v2_name);
            tighten(&limit, CGROUP_FOLDER "/unified", group, v2_name);
        }
    }
    if (groups)
        fclose(groups);
    free(line);
    free(v1_mount);
    return limit;
}

static void examine_hugetlb_limit(const char *name, long long page, const char *resource)
{
    char *v1_name = text_format("hugetlb.%s.limit_in_bytes", name);
    char *v2_name = text_format("hugetlb.%s.max", name);
    struct limit limit = find_limit("hugetlb", v1_name, v2_name);
    long long pool =
        page * read_number("/sys/kernel/mm/hugepages/hugepages-%lldkB/nr_hugepages", page / 1024);

    if (limit.file && limit.bytes < page && pool > 0) {
        finding(ADVICE, "cgroup", "the host has %s in pages of %s, but this cgroup may use none",
                size_word((double)pool).text, size_word((double)page).text);
        remedy("echo %lld | sudo tee %s  # in Kubernetes, request %s", pool, limit.file, resource);
    } else if (limit.file) {
        finding(FINE, "cgroup", "pages of %s are limited to %s", size_word((double)page).text,
                size_word((double)limit.bytes).text);
    }
    free(limit.file);
    free(v1_name);
    free(v2_name);
}

void examine_cgroups(void)
{
    struct limit memory = find_limit("memory", "memory.limit_in_bytes", "memory.max");
    if (memory.file)
        finding(memory.bytes < SMALL_MEMORY_LIMIT ? ADVICE : FINE, "cgroup",
                "memory is limited to %s; by default a broker here maps half",
                size_word((double)memory.bytes).text);
    else
        finding(FINE, "cgroup", "memory is not limited");
    if (memory.bytes < SMALL_MEMORY_LIMIT)
        remedy("echo 4G | sudo tee %s  # or docker run --memory 4g", memory.file);
    free(memory.file);

    examine_hugetlb_limit("2MB", 2LL << 20, "hugepages-2Mi");
    examine_hugetlb_limit("1GB", 1LL << 30, "hugepages-1Gi");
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
