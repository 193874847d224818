/* A map's index: a path-compressed radix trie on the key, four bits to a level. It is ordered, an
 * update changes one slot, and it grows a node at a time, so no put ever pays for a rehash. A
 * million keys are five or six levels deep, and no key is deeper than sixteen.
 *
 * Invariant: a node has two children or more, and all keys below it share its prefix. */
#pragma once

#include <shm/tables.h>

#define SHM_TRIE_FANOUT 16
#define SHM_TRIE_NODE UINT64_C(1) /* added to a slot's reference unless that is a tuple's head */

/* Keys as unsigned numbers in the same order. */
static inline uint64_t shm_trie_key(int64_t key)
{
    return (uint64_t)key ^ UINT64_C(1) << 63;
}

/* A node is a block whose body is its slots. */
static inline shm_word *shm_trie_slots(struct shm_block *node)
{
    return shm_block_body(node);
}

struct shm_trie_slot {
    struct shm_block *block; /* the node, or the map itself, that the word lies in */
    shm_word *word;
};

/* Where a search ended. It is good until this trie changes. */
struct shm_trie_path {
    uint64_t key;
    shm_ref tuple; /* 0: the key is absent */
    struct shm_trie_slot slot;
    struct shm_trie_slot parent; /* the slot that holds slot.block; word is NULL at the root */
    uint64_t neighbour; /* if the key is absent and the slot taken: a key of what is there */
};

enum shm_status shm_trie_find(struct shm_op *op, const struct shm_handle *map, shm_word *root,
                              uint64_t key, struct shm_trie_path *path);
enum shm_status shm_trie_first(struct shm_op *op, const struct shm_handle *map, shm_word *root,
                               struct shm_trie_path *path);

/* Lists the keys from `list->from` up, in order, until the list is full. */
enum shm_status shm_trie_list(struct shm_op *op, const shm_word *root, struct shm_key_list *list);

/* Adds an absent key. It may allocate, so it is the first step of its transaction. */
enum shm_status shm_trie_insert(struct shm_op *op, const struct shm_handle *map,
                                const struct shm_trie_path *path, shm_ref tuple);
void shm_trie_replace(struct shm_op *op, const struct shm_trie_path *path, shm_ref tuple);
void shm_trie_remove(struct shm_op *op, const struct shm_trie_path *path);
