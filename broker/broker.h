/* tstaged's private state. It runs on one thread, and never waits for anything but epoll. */
#ifndef BROKER_BROKER_H
#define BROKER_BROKER_H

#include <device/gpu.h>
#include <shm/kind.h>
#include <shm/message.h>

#include <sys/queue.h>
#include <sys/types.h>

#define MIB (UINT64_C(1) << 20)
#define MAX_CONTAINERS 1024

enum page_policy {
    PAGES_AUTO,
    PAGES_HUGE,
    PAGES_NORMAL
};

struct options {
    const char *socket;
    const char *store; /* --hugetlbfs */
    uint64_t max_memory;
    enum page_policy pages;
    uint64_t huge_page_size;
    uint32_t group;
    bool exit_when_idle;
    int private_fd; /* where a private broker reports its socket, or why it has none; else -1 */
    pid_t parent;
};

/* What a request came to. Handlers return TSTAGE_OK, or refuse() with the reason. */
struct answer {
    struct shm_reply reply;
    int fds[SHM_MESSAGE_FDS]; /* owned; -1 for none */
    bool postponed;
};

__attribute__((format(printf, 3, 4))) int refuse(struct answer *answer, int status,
                                                 const char *format, ...);

struct peer {
    uid_t uid;
    pid_t pid;
    gid_t *groups;
    size_t group_count;
};

bool peer_in_group(const struct peer *peer, uint32_t group);

/* A descriptor that the loop watches. */
struct watch {
    int fd;
    void (*ready)(struct watch *watch);
};

#define OWNER_OF(pointer, type, field) ((type *)((char *)(pointer)-offsetof(type, field)))

struct connection {
    struct watch socket;
    struct peer peer;
    struct member *member;
    bool ignored; /* it broke the protocol, but may still be using what it holds */
    TAILQ_ENTRY(connection) link;
};

/* An attached client. */
struct member {
    uint32_t id;
    struct container *container;
    struct connection
        *connection;      /* NULL for one inherited from an earlier broker, until it calls */
    struct watch process; /* its pidfd, or -1 */
    uid_t uid;
    pid_t pid;
    uint32_t place;
    char gpu_device[SHM_DEVICE_TEXT]; /* empty unless its device names a GPU */
    bool uses_gpu;
    uint32_t pin_failures;
    char command[16];
    int64_t attached_at;
    bool shut_down;
    uint64_t newly_opened; /* by its latest open or create, unless it had that open already */
    TAILQ_ENTRY(member) link;
};

enum page_kind {
    PAGE_HUGETLB,
    PAGE_TRANSPARENT,
    PAGE_NORMAL
};

struct region {
    uint32_t number;
    int fd;
    char *base;
    uint64_t bytes;
    uint64_t filled;
    enum page_kind kind;
    uint64_t page_size;
    uint32_t place;
    uint32_t pools;
    bool bound;                           /* to its place by mbind, rather than by first touch */
    int node;                             /* as observed */
    uint64_t allocations_when_seen_empty; /* plus 1; 0 if it was in use at the last trim */
    bool on_gpu;
    struct gpu_allocation gpu;
    TAILQ_ENTRY(region) link;
};

enum object_state {
    OBJECT_NAMED,
    OBJECT_DESTROYED, /* updates that began earlier may be under way */
    OBJECT_QUIET,     /* its contents are to be collected */
    OBJECT_EMPTIED,   /* it goes with its last handle */
};

struct object {
    struct shm_handle handle;
    enum object_state state;
    uint32_t creator;
    struct shm_block *value; /* a variable's tensor */
    TAILQ_ENTRY(object) link;
};

struct container_terms {
    char name[SHM_MAX_CONTAINER_NAME + 1];
    uint32_t owner;
    uint32_t group;
    uint32_t place;
    uint64_t quota; /* 0: none */
    bool kept;      /* created on purpose, so it stays when it is unused */
};

struct container {
    struct container_terms terms;
    uint64_t instance;
    bool removed; /* its name is free, and it goes with its last member */
    bool damaged;
    const char *refusal; /* why its files were not adopted; then nothing below is set */

    struct shm_space space;
    TAILQ_HEAD(region_list, region) regions;
    uint64_t bytes_mapped;
    uint32_t last_number[SHM_REGIONS];
    struct gpu_uuid gpus[SHM_MAX_GPUS];
    uint32_t gpu_count;

    TAILQ_HEAD(, member) members;
    struct shm_slot_set taken_slots;
    struct shm_slot_set dead_slots; /* recovered, with blocks still to be collected */
    uint32_t inherited_members;

    TAILQ_HEAD(, object) objects;
    struct object *object_at[SHM_OBJECTS];
    void *names; /* a tsearch() tree of the named objects */
    uint32_t object_cursor;

    int64_t collect_at; /* SHM_NEVER if there is nothing to collect */
    int64_t collect_not_before;
    int64_t collect_retry;
    int64_t trim_at;
    uint32_t unused_trims;
    TAILQ_ENTRY(container) link;
};

struct broker {
    struct options options;
    int64_t started_at;
    bool stopping;
    uint64_t bytes_mapped;
    TAILQ_HEAD(, container) containers;
};

extern struct broker broker;

#define EACH_CONTAINER(container) TAILQ_FOREACH (container, &broker.containers, link)

/* For loops whose body may free the element. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a declaration can have none. */
#define EACH_SAFELY(type, item, list)                                                              \
    for (type *item = TAILQ_FIRST(list), *item##_next;                                             \
         (item) && (item##_next = TAILQ_NEXT(item, link), true); (item) = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

// NOLINTNEXTLINE(misc-redundant-expression): two layers have to agree
_Static_assert(DEVICE_NO_NODE == -1, "what shm_place_node() returns for none");

/* log.c */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);
/* Says why the broker cannot start or go on, and returns false. */
__attribute__((format(printf, 1, 2))) bool give_up(const char *format, ...);

/* options.c: returns -1 to go on, or an exit status. */
int options_parse(int argc, char **argv, struct options *options);

/* loop.c */
bool loop_open(void);
bool watch_start(struct watch *watch, int fd, void (*ready)(struct watch *));
void watch_only_hangup(struct watch *watch);
void watch_close(struct watch *watch);
void loop_run(void);

/* listener.c */
/* flock(), but outwaits a holder that is on its way out. `holder_lives` may end the wait early. */
int lock_from_predecessor(int fd, bool (*holder_lives)(void));
bool listener_open(void);
bool listener_made_folder(void);
void listener_close(void);

/* connection.c */
void connection_accept(int fd);
/* Says why the caller is about to close the socket. */
void connection_turn_away(int fd, const char *reason);
void connection_attach(struct connection *connection, struct member *member);
void connection_serve(struct connection *connection);
void connection_reply(struct connection *connection, uint32_t serial, struct answer *answer);
void connection_close(struct connection *connection);
/* Reads what an ended process had still sent. */
bool connection_said_goodbye(struct connection *connection);
void connections_close_all(void);
void answer_init(struct answer *answer);
/* Adds a duplicate of the descriptor, after any that it has. */
int answer_add_fd(struct answer *answer, int fd);

/* requests.c: takes `pidfd`. False if the request has no place on this connection. */
bool request_handle(struct connection *connection, const struct shm_request *request, int pidfd);

/* container.c */
struct container *container_new(const struct container_terms *terms, uint64_t instance);
struct container *container_find(const char *name);
struct container *container_by_instance(uint64_t instance);
bool container_admits(const struct container *container, const struct peer *peer);
int container_create(const struct container_terms *terms, struct answer *answer,
                     struct container **out);
void container_remove(struct container *container);
/* With `erase` its memory and files go too; without, clients and a later broker may go on using
 * them. */
void container_free(struct container *container, bool erase);
/* Whether nothing would be lost with it: it has no client or name, and was not made on purpose. */
bool container_is_disposable(const struct container *container);
void container_op(struct container *container, struct shm_op *op);
/* Notes what the broker's own attempt came to. True for SHM_OK. */
bool container_succeeded(struct container *container, enum shm_status status);
bool container_is_damaged(struct container *container);
/* Finds files that have been cut short, without touching them. Costs a system call for each. */
void container_inspect_files(struct container *container);
int container_refuse_damaged(const struct container *container, struct answer *answer);
void container_guard_against_sigbus(void);

/* members.c */
struct member *member_new(struct container *container, uint32_t id);
int member_attach(struct connection *connection, struct container *container,
                  const struct shm_request *request, int *pidfd, struct answer *answer);
void member_shut_down(struct member *member);
void member_depart(struct member *member, bool holds_nothing);
void member_free(struct member *member);
void member_vacate_slot(struct container *container, uint32_t slot);

/* objects.c */
int object_open(struct member *member, const struct shm_request *request, struct answer *answer);
int object_create(struct member *member, const struct shm_request *request, struct answer *answer);
int object_destroy_requested(struct member *member, const struct shm_request *request,
                             struct answer *answer);
/* The member has closed the object. Id 0: it made no handle of its latest open or create. */
void object_closed(struct member *member, uint64_t id);
struct object *object_by_id(const struct container *container, uint64_t id);
void object_destroy(struct container *container, struct object *object);
/* Moves the object on, and perhaps frees it, if nobody has it open. */
void object_review(struct container *container, struct object *object);
bool objects_lie_in(const struct container *container, const struct region *region);
void objects_review(struct container *container);
/* The first only reads, so a container that fails it is left as it was found. It returns 0, ENOMEM
 * or EBADMSG. */
int objects_restore(struct container *container);
void objects_take_over(struct container *container);
void objects_free(struct container *container);

/* upkeep.c */
void upkeep_request_collection(struct container *container);
/* Collects now if anything is pending. True if that happened and is complete. */
bool upkeep_collect(struct container *container);
/* Gives back every region that can be emptied, however recently it was used. */
void upkeep_squeeze(struct container *container);
/* Does what is due, and returns when more will be. */
int64_t upkeep_run(void);

/* region.c */
struct region_plan {
    uint32_t number;
    uint32_t place;
    uint32_t pools;
    bool hugetlb;
    uint64_t bytes;
};
/* These return 0 or an errno; EXDEV says that a page landed on another node. */
int region_begin(struct container *container, const struct region_plan *plan, struct region **out);
int region_fill_some(struct region *region);
int region_commit(struct container *container, struct region *region);
int region_adopt(struct container *container, uint32_t number, int fd, uint64_t bytes);
struct region *region_find(const struct container *container, uint32_t number);
void region_free(struct container *container, struct region *region, bool erase);

/* growth.c */
/* Whether the options allow hugetlb pages, or else the other kinds. */
bool growth_may_use(bool hugetlb);
int growth_request(struct member *member, const struct shm_request *request, struct answer *answer);
int growth_create_root(struct container *container, struct answer *answer);
/* Does a bounded amount of work. False if there was none. */
bool growth_step(void);
void growth_forget_connection(const struct connection *connection);

/* gpu.c */
int gpu_place_request(struct container *container, const struct shm_request *request,
                      struct answer *answer);
bool gpu_place_is_known(const struct container *container, uint32_t place);
/* Of any place. */
const char *gpu_place_name(const struct container *container, uint32_t place);
/* The size of a region for a block of `units`, and if `roomy` for later ones too. */
uint64_t gpu_model_bytes(const struct container *container, uint32_t place, uint64_t units,
                         bool roomy);
bool gpu_could_hold(const struct container *container, uint32_t place, uint64_t units);
/* Makes the allocation that the region is a model of. */
bool gpu_back_region(const struct container *container, struct region *region,
                     struct shm_text *obstacle);

/* host.c */
uint64_t host_memory_bytes(void);
/* What can be populated now without calling up an OOM killer, and whose limit that is. */
uint64_t host_headroom(int node, const char **limited_by);
uint64_t host_free_huge_pages(uint64_t page_size, int node);
/* A process's CPU mask, as "0-3,8"; empty if it cannot be seen from here. */
struct shm_text host_cpus_of(pid_t pid);
bool host_node_lacks_huge_pages(int node, uint64_t bytes);
uint64_t host_usable_hugetlb_bytes(void);
/* Why that is 0, and the remedy. */
struct shm_text host_explain_no_hugetlb(void);
struct shm_text host_reserve_command(uint64_t page_size, int node, uint64_t more_pages);

/* usage.c */
struct usage {
    uint64_t total;
    uint64_t by_slot[SHM_SLOTS];
    uint64_t by_object[SHM_OBJECTS];
};
/* Valid until the next call. */
const struct usage *usage_measure(struct container *container);
struct shm_text usage_top_holders(struct container *container, const struct usage *usage);

/* status.c */
int status_report(const struct peer *peer, struct container *only, struct answer *answer);

/* store.c: the folder of region files. */
bool store_open(void);
bool store_is_hugetlb(void);
int store_create_region(const struct container *container, uint32_t number);
int store_commit_region(const struct container *container, uint32_t number);
void store_erase_region(const struct container *container, uint32_t number);
int store_record(const struct container *container, const struct container_terms *terms);
void store_erase_container(const struct container *container);
int store_open_presence(const struct container *container, uint32_t slot);
bool store_is_present(const struct container *container, uint32_t slot);
int store_watch_for_closes(void);
enum store_file_kind {
    STORE_RECORD,
    STORE_REGION,
    STORE_UNFINISHED,
    STORE_TOMBSTONE,
    STORE_UNKNOWN
};
struct store_file {
    const char *name;
    uint64_t bytes;
    bool has_holes;
    uint64_t instance;
    uint32_t region;
    struct container_terms terms;
};
bool store_scan(enum store_file_kind kind, void (*visit)(const struct store_file *file));
int store_open_file(const char *name);
void store_unlink(const struct store_file *file);
void store_finish_removal(uint64_t instance);

/* restore.c */
bool restore_containers(void);
int64_t restore_poll_members(int64_t now);

#endif
