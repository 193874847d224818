/* The guest's first process: runs the cases, prints TAP and switches the machine off. */
#include "guest.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#define MAX_CASES 128
#define CASE_SECONDS 90

static struct {
    const char *name;
    void (*run)(void);
} cases[MAX_CASES];
static size_t case_count;

void add_case(const char *name, void (*run)(void))
{
    EXPECT(case_count < MAX_CASES);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void fail_at(const char *file, int line, const char *what)
{
    printf("# %s:%d: expected %s\n# errno: %s\n# last error: %s\n# broker: %s\n", file, line, what,
           strerror(errno), tstage_last_error(), broker_log());
    _exit(EXIT_FAILURE);
}

static void mount_new(const char *type, const char *folder)
{
    mkdir(folder, 0755);
    EXPECT(mount(type, folder, type, 0, NULL) == 0);
}

static long oom_kills(void)
{
    return strtol(strstr(read_file("/proc/vmstat"), "oom_kill ") + strlen("oom_kill "), NULL, 10);
}

/* A case also fails if the OOM killer ran, or if a hugetlb page stayed in use. */
static bool passes(void (*run)(void))
{
    long killed_before = oom_kills();
    EXPECT(mkdir(CGROUP, 0755) == 0);
    pid_t child = fork();
    if (child == 0) {
        alarm(CASE_SECONDS);
        run();
        _exit(EXIT_SUCCESS);
    }
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child);
    while (wait(NULL) > 0)
        ;
    EXPECT(rmdir(CGROUP) == 0);
    write_file("/proc/sys/vm/nr_hugepages", "0");

    long leaked = strtol(read_file("/proc/sys/vm/nr_hugepages"), NULL, 10);
    long killed = oom_kills() - killed_before;
    if (status || leaked || killed)
        printf("# wait status %#x, %ld hugetlb pages leaked, %ld OOM kills\n", status, leaked,
               killed);
    return !status && !leaked && !killed;
}

static bool is_selected(const char *name, char **words)
{
    for (char **word = words; *word; word++)
        if (strstr(name, *word))
            return true;
    return !words[0];
}

int main(int argc, char **argv)
{
    if (getpid() != 1) {
        fputs("this program takes over a machine; start it with tests/numa/run\n", stderr);
        return EXIT_FAILURE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    mount_new("proc", "/proc");
    mount_new("sysfs", "/sys");
    mount_new("cgroup2", "/sys/fs/cgroup");
    mount_new("devtmpfs", "/dev");
    mount_new("tmpfs", "/tmp");
    write_file("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset +memory +hugetlb");

    /* Without "nokaslr" the kernel's image lands on any node, and takes a varying share of it. Only
     * the decompressor knows that word, so the kernel passes it on to us. */
    char **selection = argv + 1 + (argc > 1 && strcmp(argv[1], "nokaslr") == 0);
    int number = 0;
    for (size_t i = 0; i < case_count; i++) {
        if (!is_selected(cases[i].name, selection))
            continue;
        const char *verdict = passes(cases[i].run) ? "ok" : "not ok";
        printf("%s %d - %s\n", verdict, ++number, cases[i].name);
    }
    printf("1..%d\n", number);
    tcdrain(STDOUT_FILENO);
    return reboot(RB_POWER_OFF);
}
