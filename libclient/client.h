/* libtstage's private state. */
#ifndef LIBCLIENT_CLIENT_H
#define LIBCLIENT_CLIENT_H

#include <device/gpu.h>
#include <shm/message.h>
#include <shm/tables.h>

#include <pthread.h>
#include <sys/queue.h>
#include <sys/single_threaded.h>
#include <sys/un.h>
#include <tstage.h>

/* ---- error.c ---- */

/* Sets this thread's error text. An argument may be that text itself. */
__attribute__((format(printf, 1, 2), cold)) void set_error(const char *format, ...);
/* A macro, so that analysers see which status a failure returns. */
#define fail(status, ...)                                                                          \
    __extension__({                                                                                \
        set_error(__VA_ARGS__);                                                                    \
        (status);                                                                                  \
    })

/* Copies a caller's option struct of any release into ours. */
int read_options(void *ours, size_t our_size, const void *theirs);
int check_name(const char *what, const char *name, size_t limit);
int read_device(const char *text, struct device *out);

/* Of the device's host memory. A GPU's own has a place from gpu_place(). */
static inline uint32_t place_of(struct device device)
{
    return device.kind == DEVICE_HOST || device.kind == DEVICE_GPU ? SHM_PLACE_HOST
                                                                   : SHM_PLACE_NODE(device.node);
}

static inline struct device device_at(uint64_t place)
{
    return device_of_node(shm_place_node(place));
}

static inline struct device device_in(const struct shm_definition *definition)
{
    struct device device;
    return gpu_device_named(definition->device, &device) ? device : device_at(definition->place);
}

/* ---- link.c: the socket to the broker ---- */

struct link {
    int fd;
    struct sockaddr_un address;
    int64_t timeout_ns;
    struct tstage_wait_hooks hooks;
    const shm_word *progress; /* while this moves, the broker is busy and not stuck; may be NULL */
    uint32_t serial;
};

/* A request, and what came back. */
struct exchange {
    struct shm_request request;
    int fd_to_send;     /* -1: none */
    bool interruptible; /* the hook may call us again, so no lock that it could need is held */
    bool hung_up;       /* it failed because the broker has gone */
    bool sent;
    bool answered;
    struct shm_reply reply;
    int fds[SHM_MESSAGE_FDS]; /* after success: the caller's to close; -1 for none */
};

void exchange_init(struct exchange *exchange, enum shm_request_type type, const char *name);
/* Sets up everything but the socket. */
int link_init(struct link *link, const struct tstage_connect_opts *opts);
/* Takes a descriptor that is to stay open, and moves it off the number of a closed standard stream.
 * The broker would take a stray message for a fault, and reuse what the client still holds. */
int link_keep_fd(int fd);
/* Connects to the link's address, or finds one if it has none, and sets its fd. */
int link_dial(struct link *link, int64_t deadline);
/* The rest between two tries to find a broker. */
int link_pause(const struct link *link);
int64_t link_answer_time(const struct link *link);
int link_exchange(struct link *link, struct exchange *exchange);
void link_tell(const struct link *link, enum shm_request_type type, uint64_t id);
int link_reentered_error(void);
int link_lock(const struct link *link, pthread_mutex_t *mutex);

static inline void link_will_block(const struct link *link)
{
    if (link->hooks.will_block)
        link->hooks.will_block();
}

static inline bool link_interrupted(const struct link *link)
{
    return link->hooks.interrupted && link->hooks.interrupted();
}

/* ---- client.c ---- */

/* Differs between a process and its forked child. A handle records it, to tell whose it is. */
extern uint32_t process_generation;

/* Lock order: naming, mapping, talking, guard. */
struct tstage_client {
    struct shm_space space;
    struct device device;
    struct device home;                /* the container's */
    _Atomic(struct gpu_regions *) gpu; /* NULL until it pins or imports a region */
    int64_t spin_ns;
    _Atomic bool closed;
    _Atomic int64_t swept_at;
    _Atomic int64_t growth_refused_at;

    pthread_mutex_t guard; /* never held for long */
    bool attached;
    _Atomic bool may_hold_more; /* than its handles account for, so the broker has to look */
    uint64_t users; /* tensors, open objects, calls, and the client until it is shut down */
    _Atomic uint64_t references; /* handles that point here, and one while it is attached */
    tstage_tensor *spare_tensors;
    LIST_HEAD(, tstage_object) objects;

    pthread_mutex_t naming;  /* attaching; opening and closing objects */
    pthread_mutex_t mapping; /* changes to the space */
    pthread_mutex_t talking; /* one exchange at a time */
    struct link link;
    int presence_fd; /* -1 unless a later broker could take this client over */
    uint64_t instance;
    char container[SHM_MAX_CONTAINER_NAME + 1];
    LIST_ENTRY(tstage_client) siblings;
};

/* Every hand-off takes the guard four times. No thread is ever started while it is held, so a
 * process with one thread can leave it alone. */
static inline void client_lock(tstage_client *client)
{
    if (!__libc_single_threaded)
        pthread_mutex_lock(&client->guard);
}

static inline void client_unlock(tstage_client *client)
{
    if (!__libc_single_threaded)
        pthread_mutex_unlock(&client->guard);
}

/* A user keeps the client attached and its regions mapped. Entering fails once it is closed. */
int client_enter(tstage_client *client);
void client_leave(tstage_client *client);
/* The same, for callers with more to do under the guard. The first returns with it held. */
int client_lock_attached(tstage_client *client);
void client_leave_and_unlock(tstage_client *client);
/* Reads a device option; NULL is the client's own. */
int client_choose_device(const tstage_client *client, const char *text, struct device *out);
void client_reference(tstage_client *client);
void client_unreference(tstage_client *client);
int client_closed_error(const tstage_client *client);

/* ---- attachment.c ---- */

int attachment_open(tstage_client *client);
void attachment_close(tstage_client *client);
void attachment_drop_fds(tstage_client *client);
/* Finds the next broker by itself, if there can be one. */
int client_ask(tstage_client *client, struct exchange *exchange);
/* Maps this region if it is live, brings the others up to date, and unmaps retired ones. */
int client_map_regions(tstage_client *client, uint32_t needed);

/* ---- object.c ---- */

#define OBJECT_CLOSING (UINT64_C(1) << 63)

struct tstage_object {
    tstage_client *client;
    _Atomic uint32_t generation;
    /* Calls, locks, iterators and variable tensors, and the handle until it sets OBJECT_CLOSING.
     * The object is open at the broker while there is one. */
    _Atomic uint64_t uses;
    _Atomic uint32_t references;            /* the handle, and one while it is open */
    _Atomic uint64_t moved_at_last_look[2]; /* for pace.c: the counters of tuples out and in */
    struct device device;
    tstage_lock *lock; /* a mutex has one holder at a time, so one will do */
    struct tstage_object_opts definition;
    LIST_ENTRY(tstage_object) siblings;
    tstage_object *next_to_close;
    struct shm_handle handle;
};

struct tstage_lock {
    tstage_object *mutex;
    uint32_t generation;
    _Atomic uint32_t references;
    bool owner_died;
};

/* `name` may be NULL if the options have an id. `extra_flags` are not for users to pass. */
int object_open(tstage_client *client, enum tstage_kind kind, const char *name,
                const struct tstage_object_opts *opts, uint32_t extra_flags, tstage_object **out);
/* Begins a use of an object of this kind, or with NULL of any. */
int object_enter(tstage_object *object, const struct shm_kind *kind);
/* The same, for a use that only some kinds have. */
#define OBJECT_ENTER_IF(object, trait)                                                             \
    ((object) && !(object)->handle.kind->trait ? object_lacks_operation(object)                    \
                                               : object_enter(object, NULL))
int object_lacks_operation(const tstage_object *object);
void object_unopen(tstage_object *object);
/* Ends a closed client's part in the object. A call that may have added it repeats this as it ends.
 */
void object_withdraw_if_closed(const tstage_object *object);

static inline void object_leave(tstage_object *object)
{
    if (RARELY(atomic_fetch_sub_explicit(&object->uses, 1, memory_order_acq_rel) ==
               (OBJECT_CLOSING | 1)))
        object_unopen(object);
}

/* For messages: the arguments of OBJECT_FORMAT. */
#define OBJECT_FORMAT "%s '%s'"
#define OBJECT_NAMED(object) (object)->handle.kind->name, (object)->handle.definition.name

/* ---- colocation.c ---- */

/* `shared` is NULL for an object that is about to be created. */
int colocation_check_affinity(const tstage_client *client, const struct shm_definition *definition,
                              struct shm_object *shared);
int colocation_check_thread(const tstage_object *object);
int colocation_check_tensor(const tstage_object *object, const tstage_tensor *tensor);

static inline int colocation_admit(const tstage_object *object)
{
    return RARELY(object->device.kind != DEVICE_HOST) ? colocation_check_thread(object) : TSTAGE_OK;
}

/* ---- call.c: drives attempts (shm/op.h) until one is final ---- */

enum memory_stage {
    MEMORY_SWEEP,
    MEMORY_GROW,
    MEMORY_REFUSED
};

struct call {
    tstage_client *client;
    tstage_object *object; /* NULL if it concerns none */
    int64_t timeout_ns;
    int64_t key;               /* or a position in a queue */
    struct shm_reader *reader; /* for a get from a feed */
    int status;
    enum shm_status outcome; /* of the latest attempt */

    /* Set at the first stall, so that a call that meets none reads no clock. */
    int64_t started;
    int64_t deadline;
    int64_t busy_since;
    int64_t hook_ran;
    struct shm_wait *wait;
    uint32_t suspect_region;
    enum memory_stage memory_stage;
    uint32_t memory_tries;
    uint64_t regions_seen;
    int refusal;
    bool may_wait_for_memory;

    struct shm_op op;
};

static inline void call_init(struct call *call, tstage_client *client, tstage_object *object,
                             int64_t timeout_ns)
{
    call->client = client;
    call->object = object;
    call->timeout_ns = timeout_ns;
    call->key = 0;
    call->started = 0;
    call->wait = NULL;
    call->may_wait_for_memory = false;
    shm_op_init(&call->op, &client->space,
                object ? object->handle.definition.place : place_of(client->device));
}

bool call_resolve(struct call *call);

/* Takes the outcome of an attempt. True: try again. False: call->status is the result. */
static inline bool call_again(struct call *call, enum shm_status outcome)
{
    call->outcome = outcome;
    call->status = TSTAGE_OK;
    if (outcome != SHM_BUSY)
        call->busy_since = 0;
    if (outcome != SHM_UNMAPPED)
        call->suspect_region = 0;
    return RARELY(outcome != SHM_OK || call->wait) && call_resolve(call);
}

/* Evaluates to the call's result. */
#define CALL_RUN(call, attempt)                                                                    \
    __extension__({                                                                                \
        while (call_again((call), (attempt)))                                                      \
            ;                                                                                      \
        (call)->status;                                                                            \
    })

/* Runs a call on an object that has been entered, and ends that use. */
#define OBJECT_CALL(call, object, timeout_ns, attempt)                                             \
    __extension__({                                                                                \
        call_init(call, (object)->client, object, timeout_ns);                                     \
        CALL_RUN(call, attempt);                                                                   \
        object_withdraw_if_closed(object);                                                         \
        object_leave(object);                                                                      \
        (call)->status;                                                                            \
    })

/* ---- pace.c ---- */

/* Precedes a get from a queue, or a put, that is about to look at the other side. It may pause. */
void pace_look(const struct call *call, tstage_object *queue, bool producing);

static inline void pace_put(const struct call *call, tstage_object *queue)
{
    if (RARELY(shm_queue_put_will_look(&queue->handle)) && !call->started)
        pace_look(call, queue, true);
}

static inline void pace_get(const struct call *call, tstage_object *queue)
{
    if (shm_queue_get_will_look(&queue->handle) && !call->started)
        pace_look(call, queue, false);
}

/* ---- explain.c ---- */

int explain_outcome(const struct call *call);
int explain_timeout(const struct call *call);
int explain_held_lock(const struct call *call, uint32_t holder);

/* ---- tensor.c ---- */

enum tensor_origin {
    TENSOR_OWNED,
    TENSOR_HELD,
    TENSOR_VARIABLE,
    TENSOR_WRAPPED
};
enum tensor_state {
    TENSOR_LIVE,
    TENSOR_MOVING,
    TENSOR_SPENT
};

struct tstage_tensor {
    tstage_client *client;
    uint32_t generation;
    _Atomic uint32_t references;
    _Atomic uint32_t state;
    enum tensor_origin origin;
    bool readonly;
    bool pinned; /* on request */
    int gpu;     /* only if it is on one */
    void *stream;
    struct device device;
    char *data;
    uint64_t nbytes;
    struct shm_block *block;
    shm_cell *cell; /* how it is held, or how its views hold it once it is spent */
    tstage_object *variable;
    tstage_tensor *next_spare;
    struct tstage_spec spec;
    int64_t strides[TSTAGE_MAX_RANK]; /* only if it is wrapped */
};

/* Blank handles, each a user of the client. Releasing one that stays blank gives it back. */
int tensors_obtain(tstage_client *client, tstage_tensor **out, size_t count);
void tensor_bind(tstage_tensor *tensor, struct shm_block *block, enum tensor_origin origin);
/* The end of a release, which lets the buffer be reused. */
void tensor_give_up(tstage_tensor *tensor);
/* Checks that a tensor is there to be read. */
int tensor_check_live(const tstage_tensor *tensor);
/* The same, as a view: a put on another thread then cannot get the buffer reused during a copy. */
int tensor_borrow(const tstage_tensor *tensor);
void tensor_give_back(const tstage_tensor *tensor);
int tensor_check_spec(const struct tstage_spec *spec, uint64_t *nbytes);
int block_alloc(struct call *call, const struct tstage_spec *spec, uint64_t nbytes,
                const struct device *device, struct shm_block **out);

/* ---- copy.c ---- */

/* Stores the source's elements row-major at `target`, in a buffer of `target_bytes` in all. */
void copy_elements(const tstage_client *client, char *target, uint64_t target_bytes,
                   const tstage_tensor *source);

/* ---- gpu_regions.c, gpu_release.c, gpu_tensor.c ---- */

/* Whether a GPU may be writing it. */
static inline bool tensor_meets_gpu(const tstage_tensor *tensor)
{
    return RARELY(tensor->device.gpu) || RARELY(tensor->pinned);
}

int gpu_place(tstage_client *client, struct device device, uint32_t *place);
/* Maps the allocation behind a GPU's region, which must precede a bind of a tensor in it. */
int gpu_import(tstage_client *client, uint32_t number);
int gpu_import_block(tstage_client *client, const struct shm_block *block);
void gpu_bind(tstage_tensor *tensor);
/* Names a tensor from an object near a GPU after that object, and pins it. */
void gpu_receive(tstage_tensor *tensor, struct device near);
/* Waits for the work that may be writing the tensor, and takes that time off the timeout. */
int gpu_await(const tstage_tensor *tensor, int64_t *timeout_ns);
/* Waits for both tensors, or for only the source if the target is `fresh`, and copies. */
int gpu_write(const tstage_tensor *target, uint64_t offset, const tstage_tensor *source,
              bool fresh);
/* Copies a source that has been awaited. With none, zeroes a block on a GPU. */
int gpu_fill_block(tstage_client *client, struct shm_block *block, const tstage_tensor *source);

/* The rest is only for a client whose `gpu` is set. */

/* True if tensor_give_up() will be called later, once the GPU is done with the buffer. */
bool gpu_defer_release(tstage_tensor *tensor);
/* Hastens what this process is about to give back. True if any came back. */
bool gpu_reclaim(tstage_client *client);
/* Each precedes the unmapping of regions. */
void gpu_forget_region(tstage_client *client, uint32_t index);
void gpu_detach(tstage_client *client);

/* ---- table.c, get.c ---- */

/* Checks a put's or a get's arguments, and turns its indices into a set of components. */
int select_components(const tstage_object *object, const int32_t *indices, const void *tensors,
                      size_t count, uint64_t *selected);

/* One attempt at a get of any kind. */
typedef enum shm_status read_attempt(struct call *call, struct shm_read *read);
/* The object has been entered. */
int table_read(struct call *call, const int32_t *indices, const struct tstage_spec *accepts,
               read_attempt *attempt, tstage_tensor **out, size_t count);
/* Enters the object too. `key` is a map's key or a queue's position, and after a pop the key that
 * it took. */
int table_get(tstage_object *object, const struct shm_kind *kind, read_attempt *attempt,
              int64_t *key, const int32_t *indices, tstage_tensor **out, size_t count,
              int64_t timeout_ns);

typedef enum shm_status put_attempt(struct call *call, const struct shm_tuple *tuple);
int table_put(tstage_object *object, const struct shm_kind *kind, put_attempt *attempt, int64_t key,
              const int32_t *indices, tstage_tensor *const *values, size_t count,
              int64_t timeout_ns);

#endif
