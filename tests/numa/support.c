#include "guest.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <numaif.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define BASE_PAGE 4096
#define MAX_FILTERED 8

static tstage_broker *broker;

bool has_words(const char *text, const char *const *words)
{
    while (*words && strstr(text, *words))
        words++;
    return !*words;
}

void write_file(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    EXPECT(fd >= 0 && write(fd, text, strlen(text)) > 0);
    close(fd);
}

const char *read_file(const char *path)
{
    static char text[8192];
    FILE *file = fopen(path, "re");
    text[file ? fread(text, 1, sizeof(text) - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
    return text;
}

void reserve_huge_pages(int node, int count)
{
    char path[96], text[16];
    snprintf(path, sizeof(path),
             "/sys/devices/system/node/node%d/hugepages/hugepages-2048kB/nr_hugepages", node);
    snprintf(text, sizeof(text), "%d\n", count);
    write_file(path, text);
    EXPECT(strcmp(read_file(path), text) == 0);
}

void run_on(unsigned cpu_mask)
{
    unsigned long mask = cpu_mask;
    EXPECT(sched_setaffinity(0, sizeof(mask), (cpu_set_t *)&mask) == 0);
}

unsigned allowed_cpus(void)
{
    unsigned long mask = 0;
    EXPECT(sched_getaffinity(0, sizeof(mask), (cpu_set_t *)&mask) == 0);
    return (unsigned)mask;
}

void enter_cgroup(const char *setting, const char *value)
{
    char path[96];
    snprintf(path, sizeof(path), CGROUP "/%s", setting);
    write_file(path, value);
    write_file(CGROUP "/cgroup.procs", "0");
}

void leave_cgroup(void)
{
    write_file("/sys/fs/cgroup/cgroup.procs", "0");
}

void filter_system_calls(const int *numbers, size_t count, uint32_t listed, uint32_t others)
{
    struct sock_filter steps[MAX_FILTERED + 3] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    EXPECT(count <= MAX_FILTERED);
    for (size_t i = 0; i < count; i++)
        steps[1 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, numbers[i], count - i, 0);
    steps[count + 1] = (struct sock_filter)BPF_STMT(BPF_RET, others);
    steps[count + 2] = (struct sock_filter)BPF_STMT(BPF_RET, listed);
    struct sock_fprog program = {count + 3, steps};
    EXPECT(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

int node_of_pages(const tstage_tensor *tensor)
{
    char *data = tstage_tensor_data(tensor);
    char *first = data - (uintptr_t)data % BASE_PAGE;
    size_t count = (data + tstage_tensor_nbytes(tensor) - first + BASE_PAGE - 1) / BASE_PAGE;
    void **pages = calloc(count, sizeof(*pages));
    int *nodes = calloc(count, sizeof(*nodes));
    EXPECT(pages && nodes);
    for (size_t i = 0; i < count; i++) {
        pages[i] = first + i * BASE_PAGE;
        (void)*(volatile char *)pages[i];
    }
    EXPECT(move_pages(0, count, pages, NULL, nodes, 0) == 0);
    int node = nodes[0];
    for (size_t i = 0; i < count; i++)
        node = nodes[i] == node ? node : -1;
    free(pages);
    free(nodes);
    return node;
}

int start_broker(const char *pages)
{
    return start_broker_with("--pages", pages);
}

int start_broker_with(const char *option, const char *value)
{
    static bool logging;
    logging = logging || dup2(memfd_create("log", MFD_CLOEXEC), STDERR_FILENO) >= 0;
    const char *args[] = {"--max-memory", "4G", option, value, NULL};
    int status = tstage_broker_start(&TSTAGE_BROKER_OPTS(.args = args), &broker);
    if (status == TSTAGE_OK)
        setenv("TSTAGE_SOCKET", tstage_broker_socket(broker), 1);
    return status;
}

void stop_broker(void)
{
    tstage_broker_stop(broker);
}

const char *broker_log(void)
{
    return isatty(STDERR_FILENO) ? "" : read_file("/proc/self/fd/2");
}

tstage_client *connect_on(const char *device)
{
    tstage_client *client = NULL;
    OK(tstage_connect(&TSTAGE_CONNECT_OPTS(.device = device, .timeout_ns = TSTAGE_FOREVER),
                      &client));
    return client;
}

int try_alloc(tstage_client *client, int64_t bytes, const char *device, tstage_tensor **out)
{
    struct tstage_spec spec = {TSTAGE_UINT8, 1, {bytes}};
    return tstage_tensor_alloc(client, &spec, &TSTAGE_TENSOR_OPTS(.device = device), out);
}

tstage_tensor *alloc(tstage_client *client, int64_t bytes, const char *device)
{
    tstage_tensor *tensor = NULL;
    OK(try_alloc(client, bytes, device, &tensor));
    return tensor;
}

struct tstage_object_opts definition(const char *device, uint32_t flags)
{
    static const struct tstage_spec component = {TSTAGE_UINT8, 1, {64}};
    return TSTAGE_OBJECT_OPTS(.components = &component, .component_count = 1, .device = device,
                              .flags = flags);
}

tstage_object *open_queue(tstage_client *client, const char *device, uint32_t flags)
{
    struct tstage_object_opts opts = definition(device, flags);
    tstage_object *queue = NULL;
    OK(tstage_queue_open(client, "work", &opts, &queue));
    return queue;
}

int put_one(tstage_client *client, tstage_object *queue)
{
    tstage_tensor *tensor = alloc(client, 64, NULL);
    int status = tstage_queue_put(queue, &tensor, 1, 0);
    tstage_tensor_release(tensor);
    return status;
}

json_t *status_list(tstage_client *client, const char *list)
{
    char *text = NULL;
    OK(tstage_client_status(client, &text));
    json_t *document = json_loads(text, 0, NULL);
    free(text);
    return json_object_get(document, list);
}

json_t *newest(tstage_client *client, const char *list)
{
    json_t *entries = status_list(client, list);
    return json_array_get(entries, json_array_size(entries) - 1);
}

int64_t number_in(const json_t *entry, const char *key)
{
    EXPECT(json_is_integer(json_object_get(entry, key)));
    return json_integer_value(json_object_get(entry, key));
}

bool text_is(const json_t *entry, const char *key, const char *text)
{
    const char *found = json_string_value(json_object_get(entry, key));
    return found && strcmp(found, text) == 0;
}

void expect_placed(tstage_client *client, int64_t bytes, int node, const char *pages)
{
    char device[16];
    snprintf(device, sizeof(device), "numa:%d", node);
    tstage_tensor *tensor = alloc(client, bytes, device);
    EXPECT(node_of_pages(tensor) == node);
    EXPECT(strcmp(tstage_tensor_device(tensor), device) == 0);
    json_t *region = newest(client, "regions");
    EXPECT(number_in(region, "node") == node);
    EXPECT(text_is(region, "pages", pages));
}
