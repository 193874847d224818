#include "trie.h"

#include <shm/alloc.h>

#define DIGIT_BITS 4

static uint64_t digit(uint64_t key, uint64_t shift)
{
    return key >> shift & (SHM_TRIE_FANOUT - 1);
}

static shm_word *first_child(struct shm_block *node)
{
    shm_word *slot = shm_trie_slots(node);
    for (int i = 1; i < SHM_TRIE_FANOUT && !shm_load(slot); i++)
        slot++;
    return slot;
}

/* Follows `key`, or with `leftmost` the smallest key. */
static enum shm_status descend(struct shm_op *op, struct shm_trie_slot root, uint64_t key,
                               bool leftmost, struct shm_trie_path *path)
{
    *path = (struct shm_trie_path){.key = key, .slot = root};
    for (uint64_t shift_above = 64;;) {
        shm_ref ref = shm_load(path->slot.word);
        if (!ref)
            return leftmost && path->parent.word ? shm_damaged(op) : SHM_OK;
        struct shm_block *block = shm_block_at(op, ref & ~SHM_TRIE_NODE);
        if (!block)
            return shm_fault(op);
        path->neighbour = shm_load(&block->key);
        if (!(ref & SHM_TRIE_NODE)) {
            if (leftmost)
                path->key = path->neighbour;
            path->tuple = path->neighbour == path->key ? ref : 0;
            return SHM_OK;
        }

        uint64_t shift = shm_load(&block->digit_shift);
        if (shift >= shift_above)
            return shm_damaged(op);
        if (!leftmost && (key ^ path->neighbour) >> shift >= SHM_TRIE_FANOUT)
            return SHM_OK;
        shift_above = shift;
        path->parent = path->slot;
        path->slot.block = block;
        path->slot.word = leftmost ? first_child(block) : &shm_trie_slots(block)[digit(key, shift)];
    }
}

enum shm_status shm_trie_find(struct shm_op *op, const struct shm_handle *map, shm_word *root,
                              uint64_t key, struct shm_trie_path *path)
{
    return descend(op, (struct shm_trie_slot){map->block, root}, key, false, path);
}

enum shm_status shm_trie_first(struct shm_op *op, const struct shm_handle *map, shm_word *root,
                               struct shm_trie_path *path)
{
    return descend(op, (struct shm_trie_slot){map->block, root}, 0, true, path);
}

// NOLINTNEXTLINE(misc-no-recursion): the shift falls with each level
static enum shm_status list_below(struct shm_op *op, uint64_t slot, uint64_t shift_above,
                                  struct shm_key_list *list)
{
    struct shm_block *block = shm_block_at(op, slot & ~SHM_TRIE_NODE);
    if (!block)
        return shm_fault(op);
    uint64_t key = shm_load(&block->key), from = shm_trie_key(list->from);
    if (!(slot & SHM_TRIE_NODE)) {
        if (key >= from)
            list->keys[list->count++] = (int64_t)shm_trie_key((int64_t)key);
        return SHM_OK;
    }
    uint64_t shift = shm_load(&block->digit_shift);
    if (shift >= shift_above)
        return shm_damaged(op);
    uint64_t prefix = key >> shift & ~(uint64_t)(SHM_TRIE_FANOUT - 1);
    enum shm_status status = SHM_OK;
    for (uint64_t i = 0; i < SHM_TRIE_FANOUT && status == SHM_OK && list->count < SHM_STRETCH;
         i++) {
        uint64_t child = shm_load(&shm_trie_slots(block)[i]);
        if (child && (prefix | i) >= from >> shift)
            status = list_below(op, child, shift, list);
    }
    return status;
}

enum shm_status shm_trie_list(struct shm_op *op, const shm_word *root, struct shm_key_list *list)
{
    list->count = 0;
    return shm_load(root) ? list_below(op, shm_load(root), 64, list) : SHM_OK;
}

static void set_slot(struct shm_op *op, struct shm_trie_slot slot, uint64_t value)
{
    shm_txn_set(op, &slot.block->self, slot.word, value);
}

enum shm_status shm_trie_insert(struct shm_op *op, const struct shm_handle *map,
                                const struct shm_trie_path *path, shm_ref tuple)
{
    uint64_t occupant = shm_load(path->slot.word);
    if (!occupant) {
        set_slot(op, path->slot, tuple);
        return SHM_OK;
    }
    uint64_t difference = path->key ^ path->neighbour;
    if (!difference)
        return shm_damaged(op);
    struct shm_block *node = shm_block_take(op, shm_want_payload(0, op->place), SHM_BLOCK_NODE);
    if (!node)
        return shm_fault(op);

    uint64_t shift = (63 - (uint64_t)__builtin_clzll(difference)) / DIGIT_BITS * DIGIT_BITS;
    shm_word *slots = shm_trie_slots(node);
    for (int i = 0; i < SHM_TRIE_FANOUT; i++)
        shm_store(&slots[i], 0);
    shm_store(&slots[digit(path->key, shift)], tuple);
    shm_store(&slots[digit(path->neighbour, shift)], occupant);
    shm_store(&node->key, path->key);
    shm_store(&node->digit_shift, shift);
    shm_txn_set(op, &node->self, &node->owner, shm_contents_owner(map));
    set_slot(op, path->slot, shm_block_ref(node) | SHM_TRIE_NODE);
    return SHM_OK;
}

void shm_trie_replace(struct shm_op *op, const struct shm_trie_path *path, shm_ref tuple)
{
    set_slot(op, path->slot, tuple);
}

void shm_trie_remove(struct shm_op *op, const struct shm_trie_path *path)
{
    set_slot(op, path->slot, 0);
    if (!path->parent.word)
        return;
    uint64_t only_child = 0;
    for (int i = 0; i < SHM_TRIE_FANOUT; i++) {
        uint64_t child = shm_load(&shm_trie_slots(path->slot.block)[i]);
        if (child && only_child)
            return;
        only_child |= child;
    }
    set_slot(op, path->parent, only_child);
    shm_txn_dispose(op, path->slot.block);
}
