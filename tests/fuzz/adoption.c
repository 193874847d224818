/* An input is a list of edits to the files that a real client and broker have left. The broker then
 * adopts them, reaps their client, and walks, evicts and removes what it has adopted. What it
 * refuses has to stay as it was. $TSTAGE_FUZZ_STORE names an empty tmpfs folder. */
#include "harness.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILES 4 /* the container's, the root, a region for a large tensor, and the cache's */
#define MAX_BYTES (4 * MIB)
#define MAX_WORDS 16384
#define MAX_EDITS 32

struct file {
    char name[NAME_MAX + 1];
    size_t bytes;
    uint64_t words[MAX_BYTES / sizeof(uint64_t)];
};

static struct file originals[FILES], files[FILES], found;
static size_t file_count;
static const char *store;
static int folder;

/* Nearly all of a region is zero or unused, so edits aim at the words that are neither. */
static struct {
    uint32_t file, index;
} used[MAX_WORDS];
static size_t used_count;

/* A cache with garbage, a pin and a claim; a snapshot with a reader; leases in every state; and a
 * watch. */
static void furnish_shared_state(tstage_client *client, tstage_object *queue, tstage_tensor **pair)
{
    const struct tstage_object_opts *definition = tstage_object_definition(queue);
    struct tstage_object_opts pairs =
        TSTAGE_OBJECT_OPTS(.components = definition->components, .component_count = 2);
    tstage_object *cache, *snapshot;
    tstage_tensor *held[2];
    tstage_lease *leases[3];
    tstage_wait_set *set;
    bool hit;
    REQUIRE(!tstage_cache_open(client, "cache", &pairs, &cache) &&
            !tstage_cache_bind(cache, "contents", 0));
    pairs.capacity = 2;
    REQUIRE(!tstage_snapshot_open(client, "snapshot", &pairs, &snapshot));
    for (int i = 0; i < 3; i++)
        REQUIRE(!tstage_cache_put(cache, &i, sizeof(i), pair, 2, 0, NULL) &&
                !tstage_cache_get(cache, &i, sizeof(i), held, 2, &hit) && hit &&
                (i > 0 || !tstage_object_clear(cache, 0)) &&
                !tstage_snapshot_publish(snapshot, NULL, pair, 2, 0) &&
                !tstage_snapshot_latest(snapshot, 0, NULL, held, 2, 0) &&
                !tstage_queue_put(queue, pair, 2, 0) &&
                !tstage_queue_lease(queue, held, 2, 0, &leases[i]));
    tstage_lease_release(leases[1]);
    REQUIRE(!tstage_lease_ack(&leases[0], 0) &&
            !tstage_cache_get_or_claim(cache, "", 0, held, 2, 0, &hit) &&
            !tstage_wait_set_create(&set) &&
            !tstage_wait_set_add(set, 0, &TSTAGE_WATCH_OPTS(.object = snapshot)) &&
            !tstage_wait_set_wait(set, &(uint64_t){0}, 1, &(size_t){0}, SHM_MS));
}

/* Leaves something of every kind behind, in a client that dies holding it. */
static void furnish(const char *socket)
{
    static const struct tstage_spec specs[] = {{TSTAGE_INT64, -1, {0}}, {TSTAGE_INT64, 0, {0}}};
    struct tstage_object_opts pairs = TSTAGE_OBJECT_OPTS(.components = specs, .component_count = 2);
    tstage_client *client;
    tstage_object *map, *queue, *feed, *mutex;
    tstage_iterator *reader;
    tstage_lock *lock;
    tstage_tensor *pair[2], *held[2];
    REQUIRE(!tstage_connect(&TSTAGE_CONNECT_OPTS(.socket = socket, .container = "job"), &client) &&
            !tstage_map_open(client, "map", &pairs, &map) &&
            !tstage_queue_open(client, "queue", &pairs, &queue) &&
            !tstage_feed_open(client, "feed", &pairs, &feed) &&
            !tstage_mutex_open(client, "mutex", NULL, &mutex) &&
            !tstage_mutex_lock(mutex, 0, &lock) &&
            !tstage_iterator_create(client, specs, 2, &reader) &&
            !tstage_iterator_make(reader, feed, 0, 1, 0) &&
            !tstage_temporary_variable_create(
                client, "variable",
                &TSTAGE_OBJECT_OPTS(.components = &specs[1], .component_count = 1), &pair[0]));
    pair[1] = pair[0];
    for (int64_t key = 0; key < 3; key++)
        REQUIRE(!tstage_map_put(map, key, NULL, pair, 2, 0) &&
                !tstage_map_put(map, -key - 1, (int32_t[]){1}, pair, 1, 0) &&
                !tstage_queue_put(queue, pair, 2, 0) && !tstage_feed_put(feed, pair, 2, 0));
    for (int peeks = 0; peeks <= SHM_INLINE_CELLS; peeks++)
        REQUIRE(!tstage_map_peek(map, 0, NULL, held, 2, 0));
    REQUIRE(
        !tstage_iterator_get_next(reader, held, 2, 0) && !tstage_queue_get(queue, held, 2, 0) &&
        !tstage_tensor_alloc(client, &(struct tstage_spec){TSTAGE_UINT8, 1, {MIB}}, NULL, held));
    furnish_shared_state(client, queue, pair);
    tstage_map_get(map, 9, NULL, held, 2, SHM_MS);
}

static void leave_files(void)
{
    const char *args[] = {"--hugetlbfs", store, "--max-memory", "9M", NULL};
    tstage_broker *first;
    REQUIRE(!tstage_broker_start(
        &TSTAGE_BROKER_OPTS(.program = getenv("TSTAGE_FUZZ_TSTAGED"), .args = args), &first));
    pid_t client = fork();
    if (client == 0) {
        furnish(tstage_broker_socket(first));
        raise(SIGSTOP);
    }
    int status;
    REQUIRE(waitpid(client, &status, WUNTRACED) == client && WIFSTOPPED(status));
    tstage_broker_stop(first);
    kill(client, SIGKILL);
    waitpid(client, NULL, 0);
}

static bool read_file(struct file *file, const char *name)
{
    int fd = openat(folder, name, O_RDONLY);
    if (fd < 0)
        return false;
    file->bytes = (size_t)read(fd, file->words, sizeof(file->words));
    close(fd);
    return true;
}

static void write_file(const struct file *file)
{
    int fd = openat(folder, file->name, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (fd < 0)
        return;
    REQUIRE(write(fd, file->words, file->bytes) == (ssize_t)file->bytes);
    close(fd);
}

static int is_ours(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    store = getenv("TSTAGE_FUZZ_STORE");
    REQUIRE(store && (folder = open(store, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) >= 0);
    leave_files();
    struct dirent **entries;
    file_count = (size_t)scandir(store, &entries, is_ours, alphasort);
    REQUIRE(file_count == FILES);
    for (uint32_t i = 0; i < file_count; i++) {
        struct file *file = &originals[i];
        memcpy(file->name, entries[i]->d_name, strlen(entries[i]->d_name) + 1);
        free(entries[i]);
        REQUIRE(read_file(file, file->name) && unlinkat(folder, file->name, 0) == 0);
        for (uint32_t index = 0; index < file->bytes / 8 && used_count < MAX_WORDS; index++) {
            used[used_count].file = i;
            used[used_count].index = index;
            used_count += file->words[index] != 0;
        }
    }
    free(entries);
    REQUIRE(used_count < MAX_WORDS);
    harness_start(store);
    return 0;
}

static uint64_t *take_word(struct input *input, uint64_t distance)
{
    size_t which = take(input, 2) % used_count;
    return &files[used[which].file].words[(used[which].index + distance) % (MAX_BYTES / 8)];
}

static void edit(struct input *input)
{
    uint64_t choice = take(input, 1);
    struct file *file = &files[choice / 32 % file_count];
    size_t kept = strlen("tstage."), length = strlen(file->name);
    switch (choice % 32) {
    case 0:
        file->bytes = shm_min(take_variant(input, file->bytes), file->bytes);
        break;
    case 1:
        kept += take(input, 1) % (length - kept + 1);
        if (kept < NAME_MAX) {
            file->name[kept] = (char)take(input, 1);
            file->name[length + (kept == length)] = '\0';
        }
        /* A name must not lead out of the folder. */
        for (char *slash; (slash = strchr(file->name, '/'));)
            *slash = '_';
        break;
    default: {
        uint64_t *word = take_word(input, choice % 32 < 16 ? 0 : take(input, 1));
        *word = take_variant(input, choice % 2 ? *word : *take_word(input, 0));
    }
    }
}

static void require_untouched(void)
{
    for (size_t i = 0; i < file_count; i++) {
        bool was_replaced = false;
        for (size_t later = i + 1; later < file_count; later++)
            was_replaced |= strcmp(files[i].name, files[later].name) == 0;
        if (!was_replaced && !strstr(files[i].name, "removed") && !strstr(files[i].name, ".new"))
            REQUIRE(read_file(&found, files[i].name) && found.bytes == files[i].bytes &&
                    memcmp(found.words, files[i].words, found.bytes) == 0);
    }
}

static void evict_all(struct container *container)
{
    const struct object *object;
    TAILQ_FOREACH (object, &container->catalog.objects, link) {
        struct shm_op op;
        uint64_t bytes = UINT64_MAX;
        container_op(container, &op);
        if (object->handle.kind->evict && !container_is_damaged(container))
            while (object->handle.kind->evict(&op, &object->handle, &bytes) == SHM_UNFINISHED)
                ;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    harness_begin();
    for (size_t i = 0; i < file_count; i++)
        memcpy(&files[i], &originals[i], offsetof(struct file, words) + originals[i].bytes);
    for (int edits = 0; input.left > 0 && edits < MAX_EDITS; edits++)
        edit(&input);
    for (size_t i = 0; i < file_count; i++)
        write_file(&files[i]);

    REQUIRE(restore_containers(&restore, &broker));
    struct container *container = TAILQ_FIRST(&broker.containers);
    REQUIRE(size > 0 || (container && !container_is_damaged(container)));
    if (container) {
        harness_exercise(container);
        if (container->refusal)
            require_untouched();
        evict_all(container);
        EACH_SAFELY (struct object, object, &container->catalog.objects)
            object_destroy(container, object);
        harness_exercise(container);
        container_remove(container);
    }
    harness_reset();
    for (size_t i = 0; i < file_count; i++)
        unlinkat(folder, files[i].name, 0);
    return 0;
}
