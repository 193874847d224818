/* One attempt at an operation on shared memory.
 *
 * Nothing in shm/ sleeps or talks to the broker in the course of an update. An attempt that cannot
 * finish undoes itself, lets go of its locks and says what it lacks; the caller supplies that and
 * tries again. The broker runs the same code, and never waits. */
#ifndef SHM_OP_H
#define SHM_OP_H

#include <shm/space.h>

enum shm_status {
    SHM_OK = 0,

    /* Try again after the named field has been seen to. */
    SHM_WAIT,       /* `event` has to move on from `seen` */
    SHM_BUSY,       /* `busy` is held */
    SHM_UNMAPPED,   /* region `missing` is not mapped here */
    SHM_UNIMPORTED, /* region `missing` is a GPU's, and its allocation is not mapped here */
    SHM_NO_MEMORY,  /* no region has room for `want` */

    /* Final. */
    SHM_DAMAGED,
    SHM_DESTROYED,
    SHM_FINISHED,  /* a put after finish */
    SHM_END,       /* a read after the last tuple */
    SHM_ABANDONED, /* a feed's last producer left unfinished */
    SHM_DUPLICATE,
    SHM_FILLED,    /* component `detail` of the incomplete tuple has been put already */
    SHM_TAKEN,     /* component `detail` has been taken already */
    SHM_MISMATCH,  /* component `detail` has a shape that the reader does not accept */
    SHM_TOO_LARGE, /* the tuple would total `detail` bytes, more than the memory limit */
    SHM_CROWDED,   /* `detail` holders, readers or waiters are the most there can be */
};

struct shm_want {
    uint64_t units;
    uint32_t place;
    uint32_t pool;   /* enum shm_pool */
    bool unextended; /* it will extend another block's cells, so it must bring no chain along */
};

#define SHM_MAX_LOOSE (TSTAGE_MAX_COMPONENTS + 4)

/* The lines that this thread wrote in its latest allocation and put. A stage of a pipeline answers
 * a tuple by doing the same again, so a reader that wakes fetches these along with the tuple. */
struct shm_habit {
    const void *block;
    const volatile void *table[3];
};
extern _Thread_local struct shm_habit shm_habit;

struct shm_op {
    struct shm_space *space;
    uint32_t place; /* where to allocate what the operation needs for itself */
    bool any_pool;  /* the container cannot grow, so any region of the right place will do */

    bool robbed;           /* another lane took the blocks that this allocation would have reused */
    enum shm_status fault; /* why a function returned NULL */
    struct shm_event *event;
    uint32_t seen;
    enum shm_wait_reason reason;
    int64_t retry_at;      /* with SHM_WAIT: try again by then, even if the event does not move */
    struct shm_lock *busy; /* with SHM_NO_MEMORY too: a held lock that hid some memory, or NULL */
    uint32_t missing;
    struct shm_want want;
    uint64_t detail;

    struct shm_lane *lane; /* held during an update */
    uint32_t step_count;
    uint32_t loose_count;
    struct shm_block *loose[SHM_MAX_LOOSE]; /* to let go of, if the update leaves them ours */
};

static inline void shm_op_init(struct shm_op *op, struct shm_space *space, uint32_t place)
{
    op->space = space;
    op->place = shm_place_is_gpu(place) ? SHM_PLACE_HOST : place;
    op->any_pool = false;
    op->robbed = false;
    op->busy = NULL;
    op->detail = 0;
    op->lane = NULL;
    op->step_count = 0;
    op->loose_count = 0;
}

static inline enum shm_status shm_damaged(struct shm_op *op)
{
    op->fault = SHM_DAMAGED;
    return SHM_DAMAGED;
}

/* Why a function returned NULL or false; never SHM_OK. */
static inline enum shm_status shm_fault(const struct shm_op *op)
{
    return op->fault == SHM_OK ? SHM_DAMAGED : op->fault;
}

static inline enum shm_status shm_refuse(struct shm_op *op, enum shm_status why, uint64_t detail)
{
    op->detail = detail;
    return why;
}

static inline enum shm_status shm_busy(struct shm_op *op, struct shm_lock *lock)
{
    op->busy = lock;
    return SHM_BUSY;
}

/* Call this before the last look at the condition, or under the lock that guards the condition. */
static inline enum shm_status shm_wait_for(struct shm_op *op, struct shm_event *event,
                                           enum shm_wait_reason reason)
{
    op->event = event;
    op->seen = shm_event_observe(event);
    op->reason = reason;
    op->retry_at = SHM_NEVER;
    return SHM_WAIT;
}

/* Sets op->fault for a reference that did not resolve. */
void shm_op_bad_reference(struct shm_op *op, shm_ref ref);

/* The block at `ref`, if its first `length` bytes are in bounds. NULL sets op->fault. */
static inline struct shm_block *shm_block_spanning(struct shm_op *op, shm_ref ref, uint64_t length)
{
    struct shm_block *block = shm_address(op->space, ref, length);
    if (block && (ref + SHM_PAYLOAD_OFFSET) % SHM_UNIT == 0 && shm_load(&block->self) == ref)
        return block;
    shm_op_bad_reference(op, ref);
    return NULL;
}

static inline struct shm_block *shm_block_at(struct shm_op *op, shm_ref ref)
{
    return shm_block_spanning(op, ref, SHM_UNIT);
}

static inline shm_ref shm_block_ref(const struct shm_block *block)
{
    return shm_load(&block->self);
}

static inline enum shm_block_kind shm_block_kind(const struct shm_block *block)
{
    return (enum shm_block_kind)(shm_load(&block->format) & 0xff);
}

static inline void *shm_block_body(struct shm_block *block)
{
    return (char *)block + SHM_BODY_OFFSET;
}

static inline void *shm_block_payload(struct shm_block *block)
{
    return (char *)block + SHM_PAYLOAD_OFFSET;
}

#endif
