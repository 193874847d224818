/* What a region holds. Region files outlive the broker, so these structs may change only in the
 * ways that format.h describes. The same goes for the structs of other shm headers that live in a
 * region.
 *
 * A region is a header and then a heap of blocks. A container's first region has the root between
 * the two. Every client may write all of it, so the broker checks each value that it reads. */
#pragma once

#include <shm/sync.h>

#include <stddef.h>
#include <tstage.h>

#define SHM_MAGIC UINT64_C(0x000a656761747374) /* "tstage\n" */
#define SHM_LAYOUT_VERSION 2

#define SHM_ROOT_REGION 1
#define SHM_REGIONS 1024 /* a region's index in the root is its number modulo this */
#define SHM_OBJECTS 16384
#define SHM_LEAST_LANES 64 /* the number of lanes is a power of two */
#define SHM_MOST_LANES 512
#define SHM_WAITS 8192
#define SHM_CLASSES 128
#define SHM_JOURNAL_STEPS 384
#define SHM_MAX_TENSOR_BYTES (UINT64_C(256) << 30)

/* Where memory is. A region has one place, and so has each of its blocks. */
#define SHM_PLACE_HOST 0
#define SHM_PLACE_NODE(node) (1 + (uint32_t)(node))
#define SHM_MAX_NODES 1024
#define SHM_PLACE_GPU(index) (2048 + (uint32_t)(index)) /* an index into the root's `gpus` */
#define SHM_MAX_GPUS 64

/* A GPU region is a scale model, in host memory, of one allocation on the GPU. Its blocks have
 * ordinary headers, so they are owned, recycled and recovered like any others. A tensor's payload
 * lies in the GPU's allocation, at its block's offset times this factor. */
#define SHM_GPU_SCALE 256

static inline bool shm_place_is_gpu(uint64_t place)
{
    return place >= SHM_PLACE_GPU(0);
}

/* -1 for the host, for a GPU, and for a value that is no place. */
static inline int shm_place_node(uint64_t place)
{
    return place <= SHM_MAX_NODES ? (int)place - 1 : -1;
}

/* A pool is the set of regions that serve one sort of block. While memory allows, blocks with
 * different lifetimes go to different pools, so that one small survivor does not keep a large
 * region from being retired. */
enum shm_pool {
    SHM_POOL_LASTING = 1, /* objects and rings */
    SHM_POOL_SMALL = 2,
    SHM_POOL_LARGE = 4,
    SHM_POOL_ANY = 7,
    SHM_POOL_CACHE = 8, /* the only pool that caches use; it grows only into spare memory */
};

/* A block is a whole number of units, and begins so that its payload is aligned to one. */
#define SHM_UNIT 256
#define SHM_BODY_OFFSET 128    /* where the body of any block but a tensor begins */
#define SHM_PAYLOAD_OFFSET 192 /* where a tensor's data, or a ring, begins */
#define SHM_INLINE_CELLS 15

enum shm_block_kind {
    SHM_BLOCK_TENSOR = 1,
    SHM_BLOCK_NODE,
    SHM_BLOCK_RING,
    SHM_BLOCK_CELLS,
    SHM_BLOCK_OBJECT,
    SHM_BLOCK_LEASES,
    SHM_BLOCK_SLAB, /* a cache's entries; the next two are its index */
    SHM_BLOCK_DIRECTORY,
    SHM_BLOCK_SHARD,
};

/* A block's owner is nobody (0), a client id, or one of these. */
#define SHM_OWNER_HEAP (UINT64_C(1) << 60)     /* free, in one of its region's bins */
#define SHM_OWNER_BLOCK (UINT64_C(2) << 60)    /* more cells for another block */
#define SHM_OWNER_CONTENTS (UINT64_C(3) << 60) /* with an object id: until that is destroyed */
#define SHM_OWNER_OBJECT (UINT64_C(4) << 60)   /* with an object id: until that is closed too */
#define SHM_OWNER_TAG (UINT64_C(15) << 60)

/* Added to a client id: the client took this block from a table, as part of a tuple. The parts of
 * one tuple share a serial, so that the tuple counts once if it is lost. A part that came alone has
 * serial 0. */
#define SHM_OWNER_TAKEN (UINT64_C(1) << 32)
#define SHM_OWNER_SERIAL_SHIFT 33
#define SHM_OWNER_SERIALS (UINT64_C(1) << 27)

/* A cell records that a client holds a block without owning it. It is 0, or the holder's slot.
 * SHM_CELL_VIEW marks a hold that only keeps the memory from being reused, and still lets the owner
 * write. */
typedef _Atomic uint16_t shm_cell;
#define SHM_CELL_VIEW 0x8000

/* Invariant: a block is in a bin of its region (owner HEAP) or in the list of one lane.
 *            `self` is the block's reference while a block begins here, and is cleared by a merge.
 * Idle:      no owner and no cell set. Only the holder of its lane may then reuse or free it. So
 *            releasing a block is a single store, which the broker can safely repeat for a dead
 *            client.
 * Writers:   the owner; for an object's block, whoever holds the object's lock. Only they set
 *            cells. A cell is cleared by its holder, or by the broker if the holder has died. */
struct shm_block {
    /* This line and the shape rarely change, so they stay cached in every process. */
    _Alignas(SHM_LINE) shm_word self;
    shm_word next; /* in its lane's circular list */
    shm_word units;
    shm_word units_before; /* of the block that ends where this begins; 0 for the first */
    shm_word place;
    shm_word format; /* kind | dtype << 8 | rank << 16 */
    shm_word nbytes;
    shm_word component; /* its index in a tuple */

    _Alignas(SHM_LINE) shm_word owner;
    union {
        shm_word key;           /* of a map's tuple; in a trie node, any key with its prefix */
        shm_word readers_left;  /* how many readers have yet to take a feed's tuple */
        shm_word previous_free; /* in its bin */
        shm_word newer_slab;    /* of its cache */
        shm_word object_kind;   /* enum tstage_kind */
    };
    union {
        shm_word link;        /* next in its chain or bin; in an extension, the block before */
        shm_word digit_shift; /* of a trie's node */
    };
    shm_word more_cells;
    _Atomic uint16_t held; /* a cell has been set since it was last allocated */
    shm_cell cells[SHM_INLINE_CELLS];

    shm_word shape[TSTAGE_MAX_RANK];
};
_Static_assert(offsetof(struct shm_block, shape) == SHM_BODY_OFFSET, "layout changed");
_Static_assert(sizeof(struct shm_block) == SHM_PAYLOAD_OFFSET, "layout changed");

/* Writer: the broker, before it shares the region; then the bins, under the region's lock. */
struct shm_region_header {
    _Alignas(SHM_LINE) shm_word magic;
    shm_word version;
    shm_word self; /* the reference of this very word */
    shm_word instance;
    shm_word bytes;
    _Alignas(SHM_LINE) shm_word bins[SHM_CLASSES]; /* lists of free blocks, by size class */
};

/* A region's lock lives here, not in the region, so that trying it never touches retired pages.
 * Writer: the broker, except for the last two fields, which the lock guards.
 * Commit: the store of `live`. The broker clears it only under the lock, for an empty heap. */
struct shm_region_entry {
    _Alignas(SHM_LINE) struct shm_lock lock;
    struct shm_lock survey_lock; /* the broker's; see shm_heap_survey() */
    shm_word number;             /* outlasts the region, so that the number is never used again */
    shm_word live;
    shm_word place;
    shm_word pools;
    shm_word allocations;
    shm_word filled_bins[SHM_CLASSES / 64];
};
_Static_assert(sizeof(struct shm_region_entry) == SHM_LINE, "layout changed");

/* One step of a transaction; see txn.h. */
struct shm_step {
    shm_word location;
    shm_word value;
};

enum shm_warmth {
    SHM_COLD, /* unused since the broker last trimmed */
    SHM_WARM,
    SHM_SWEPT_WHILE_WARM, /* warm, and swept for another lane's sake since its last use */
};

struct shm_class {
    shm_word next; /* the block at which the search for an idle one begins */
    shm_word count;
    shm_word search_budget; /* a hint: how many blocks the next search may visit */
    shm_word warmth;        /* a hint: enum shm_warmth */
};

/* A lane is what a thread locks for the length of one update. It has a journal (txn.h) and, for
 * each size class, a list of blocks to recycle. Lanes belong to the container, not to a client. So
 * a death strands no blocks, and a thread that finds its usual lane taken can use another. */
struct shm_lane {
    _Alignas(SHM_LINE) struct shm_lock lock;
    shm_word ever_used;
    shm_word step_count;
    struct shm_step steps[SHM_JOURNAL_STEPS];
    struct shm_class classes[SHM_CLASSES];
};

/* Writer: the broker, unless said otherwise. `id` is 0 while nothing refers to the slot. */
struct shm_slot {
    shm_word id;
    _Atomic uint32_t generation;
    _Atomic uint32_t last_destroy; /* the serial of its latest request that destroyed an object */
    shm_word pid;       /* the client adds SHM_SAID_GOODBYE, in case no broker is running */
    shm_word shut_down; /* the client stores its id here when it shuts down */
};
#define SHM_SAID_GOODBYE (UINT64_C(1) << 32)

enum shm_wait_reason {
    SHM_WAIT_ROOM = 1,
    SHM_WAIT_TUPLE,
    SHM_WAIT_KEY,
    SHM_WAIT_READERS,
    SHM_WAIT_MUTEX,
    SHM_WAIT_LOCK,
    SHM_WAIT_MEMORY,
    SHM_WAIT_PRODUCER,
    SHM_WAIT_CHECK, /* not a sleep: a check is reading the regions; see pause.h */
    SHM_WAIT_VERSION,
    SHM_WAIT_REASONS
};

/* A sleeping call; see waits.h. A client claims the entry by setting `client`, and publishes it by
 * setting `reason`. */
struct shm_wait {
    _Atomic uint32_t client;
    union {
        _Atomic uint32_t passed_over; /* a mutex waiter that did not come for its turn */
        _Atomic uint32_t is_watch;    /* for any other reason; see watch.h */
    };
    shm_word reason;
    shm_word object;
    shm_word key; /* or a ticket for a mutex */
    shm_word since;
};

/* Writer: the broker, when it creates or migrates the container. See format.h. */
struct shm_format {
    shm_word compatible_features;
    shm_word incompatible_features;
    shm_word ring_line_bytes;
};

#define SHM_SPARE_WORDS 6139

struct shm_root {
    struct shm_region_header region;

    _Alignas(SHM_LINE) shm_word damaged; /* set for good by whoever finds a broken invariant */
    shm_word region_limit;               /* above the index of every live region */
    shm_word wait_limit;                 /* above the index of every wait */
    struct shm_event released;           /* notified only while an allocation sleeps on it */
    shm_word pause_ends;                 /* 0, or when a check's pause runs out; see pause.h */
    struct shm_event resumed;

    /* Written by the broker alone. */
    _Alignas(SHM_LINE) shm_word regions_added;
    shm_word task_progress; /* moves while the broker works on a client's request */
    shm_word object_serial;
    shm_word clients_died;
    shm_word tuples_lost;

    shm_word gpus[SHM_MAX_GPUS][2]; /* UUIDs; each is stored before its place is first given out */

    struct shm_region_entry regions[SHM_REGIONS];
    struct shm_slot slots[SHM_SLOTS];
    shm_word objects[SHM_OBJECTS]; /* an object's index is its id modulo SHM_OBJECTS */
    struct shm_wait waits[SHM_WAITS];

    struct shm_format format;
    struct shm_event bells[SHM_SLOTS]; /* see watch.h */
    shm_word lane_count;               /* fixed at creation; 0 for SHM_LEAST_LANES */
    shm_word lane_groups;              /* a hint: how many NUMA nodes share out the lanes */
    shm_word spare[SHM_SPARE_WORDS];   /* zero; a new field takes its room from the front */

    struct shm_lane lanes[];
};
_Static_assert(sizeof(struct shm_root) == 723136 && sizeof(struct shm_lane) == 10304 &&
                   offsetof(struct shm_root, waits) == 329920,
               "layout changed");

static inline uint64_t shm_root_bytes(uint32_t lanes)
{
    return sizeof(struct shm_root) + lanes * sizeof(struct shm_lane);
}
