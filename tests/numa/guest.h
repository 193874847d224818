/* Cases that run in the guest which `run` boots. Each has a process of its own, which starts with
 * every CPU, empty hugetlb pools and no broker, and ends at its first failed expectation.
 *
 *   node   0         1   2           3        4
 *   CPUs   0 and 1   2   3           absent   none
 *   MiB    320       192 no memory            128 */
#ifndef TESTS_NUMA_GUEST_H
#define TESTS_NUMA_GUEST_H

#include <tstage.h>

#include <jansson.h>
#include <sys/types.h>

#define MIB (INT64_C(1) << 20)
#define CGROUP "/sys/fs/cgroup/case"

enum cpu_mask {
    CPU_0 = 1,
    CPU_1 = 2,
    CPUS_OF_NODE_0 = CPU_0 | CPU_1,
    CPUS_OF_NODE_1 = 4,
    CPUS_OF_NODE_2 = 8,
    ALL_CPUS = 15,
};

void add_case(const char *name, void (*run)(void));
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        add_case(#name, name);                                                                     \
    }                                                                                              \
    static void name(void)

_Noreturn void fail_at(const char *file, int line, const char *what);
bool has_words(const char *text, const char *const *words);

#define EXPECT(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define OK(call) EXPECT((call) == TSTAGE_OK)
/* The call fails with that status, and its message has each of the strings. */
#define REFUSED(call, status, ...)                                                                 \
    EXPECT((call) == (status) &&                                                                   \
           has_words(tstage_last_error(), (const char *[]){__VA_ARGS__, NULL}))

/* ---- The kernel ---- */

void write_file(const char *path, const char *text);
/* The start of a file, until the next call. */
const char *read_file(const char *path);
void reserve_huge_pages(int node, int count);
void run_on(unsigned cpu_mask);
unsigned allowed_cpus(void);
/* Moves this process, and so whatever it starts, into CGROUP with that setting; and out again. */
void enter_cgroup(const char *setting, const char *value);
void leave_cgroup(void);
/* Gives the listed system calls of this thread one seccomp action, and the rest another. */
void filter_system_calls(const int *numbers, size_t count, uint32_t listed, uint32_t others);
/* Touches every page, and asks the kernel where it is. -1 if they are on several nodes. */
int node_of_pages(const tstage_tensor *tensor);

/* ---- tstage ---- */

/* Starts the broker that later connects find, with a --max-memory that is never the limit. */
int start_broker(const char *pages);
int start_broker_with(const char *option, const char *value);
void stop_broker(void);
/* What brokers have printed. */
const char *broker_log(void);

/* A NULL device is the default one. */
tstage_client *connect_on(const char *device);
int try_alloc(tstage_client *client, int64_t bytes, const char *device, tstage_tensor **out);
tstage_tensor *alloc(tstage_client *client, int64_t bytes, const char *device);
/* The definition of an object with one uint8 component of 64 elements. */
struct tstage_object_opts definition(const char *device, uint32_t flags);
tstage_object *open_queue(tstage_client *client, const char *device, uint32_t flags);
/* Allocates on the client's device and puts. */
int put_one(tstage_client *client, tstage_object *queue);

/* A list in the client's status document, and the last entry of it. */
json_t *status_list(tstage_client *client, const char *list);
json_t *newest(tstage_client *client, const char *list);
int64_t number_in(const json_t *entry, const char *key);
bool text_is(const json_t *entry, const char *key, const char *text);

/* Allocates a tensor that needs a new region. The kernel and the status must both have it on the
 * node, on that kind of page. */
void expect_placed(tstage_client *client, int64_t bytes, int node, const char *pages);

#endif
