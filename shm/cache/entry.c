/* Keys and entries. Both the hash and the layout are part of the format of regions. */
#include "body.h"

#include <string.h>

#define WORD sizeof(shm_word)

/* The fractions of the golden ratio and of the roots of 3 and 5, made odd. */
#define MIX_A UINT64_C(0x9e3779b97f4a7c15)
#define MIX_B UINT64_C(0xbb67ae8584caa73b)
#define MIX_C UINT64_C(0x3c6ef372fe94f82b)

static uint64_t scramble(uint64_t value, uint64_t odd)
{
    value *= odd;
    return value ^ value >> 32;
}

/* Each step can be reversed, so keys of one length that differ in a single word never collide. */
struct shm_key shm_key_of(const void *bytes, uint32_t size)
{
    uint64_t hash = size * MIX_C;
    for (uint32_t at = 0; at < size; at += WORD) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, shm_min(size - at, WORD));
        hash = scramble(scramble(hash ^ word, MIX_A), MIX_B);
    }
    return (struct shm_key){bytes, size, scramble(hash, MIX_C)};
}

static uint64_t shapes_offset(uint32_t key_size)
{
    return sizeof(struct shm_entry) + shm_round_up(key_size, WORD);
}

/* Lays the parts out from `end`, and returns the entry's size. A large part begins on a cache line.
 * That is possible because an entry with a large part always has a block to itself. */
static uint64_t place_parts(struct shm_entry_view *entry, uint32_t part_count, uint64_t end)
{
    for (struct shm_entry_part *part = entry->parts; part < entry->parts + part_count; part++) {
        part->offset = part->nbytes > SHM_PACKED_ENTRY_BYTES
                           ? shm_round_up(end, SHM_LINE)
                           : shm_round_up(end, SHM_ENTRY_ALIGNMENT);
        end = part->offset + shm_min(part->nbytes, SHM_MAX_TENSOR_BYTES + 1);
    }
    return shm_round_up(end, SHM_ENTRY_ALIGNMENT);
}

void shm_entry_plan(struct shm_entry_view *entry, uint32_t part_count, const struct shm_key *key)
{
    uint64_t end = shapes_offset(key->size);
    for (uint32_t i = 0; i < part_count; i++)
        end += (1 + (uint64_t)entry->parts[i].spec.rank) * WORD;
    entry->bytes = place_parts(entry, part_count, end);
}

void shm_entry_describe(const struct shm_entry_view *entry, uint32_t part_count,
                        const struct shm_key *key)
{
    struct shm_entry *header = (struct shm_entry *)entry->start;
    shm_store(&header->bytes, entry->bytes);
    shm_store(&header->key_size_and_offset, key->size);
    if (key->size > 0)
        memcpy(header + 1, key->bytes, key->size);
    shm_word *word = (shm_word *)(entry->start + shapes_offset(key->size));
    for (uint32_t i = 0; i < part_count; i++) {
        const struct tstage_spec *spec = &entry->parts[i].spec;
        shm_store(word++, (uint64_t)spec->rank);
        for (int32_t axis = 0; axis < spec->rank; axis++)
            shm_store(word++, (uint64_t)spec->shape[axis]);
    }
}

void shm_entry_set_offset(void *start, uint64_t offset)
{
    shm_word *word = &((struct shm_entry *)start)->key_size_and_offset;
    shm_store(word, offset << 32 | (uint32_t)shm_load(word));
}

enum shm_status shm_entry_at(struct shm_op *op, shm_ref ref, struct shm_entry_view *entry,
                             struct shm_key *key)
{
    struct shm_span span;
    if (ref % SHM_ENTRY_ALIGNMENT ||
        !shm_resolve(op->space, ref, sizeof(struct shm_entry), &span)) {
        shm_op_bad_reference(op, ref);
        return shm_fault(op);
    }
    /* The caller usually reads on. Without a prefetch, the cache misses of the next lines would be
     * most of its time. */
    for (int line = 1; line < 4; line++)
        shm_will_read(span.at + line * SHM_LINE);
    const struct shm_entry *header = (struct shm_entry *)span.at;
    entry->start = span.at;
    entry->bytes = shm_load(&header->bytes);
    key->bytes = header + 1;
    key->size = (uint32_t)shm_load(&header->key_size_and_offset);
    return entry->bytes <= span.bytes && shapes_offset(key->size) <= entry->bytes ? SHM_OK
                                                                                  : shm_damaged(op);
}

enum shm_status shm_entry_read(struct shm_op *op, const struct shm_handle *cache, shm_ref ref,
                               uint32_t key_size, struct shm_entry_view *entry)
{
    /* The slab's header is not read, which would cost a large cache another miss for each hit. */
    uint64_t offset = shm_load(&((struct shm_entry *)entry->start)->key_size_and_offset) >> 32;
    shm_ref slab = ref - offset - SHM_PAYLOAD_OFFSET;
    if (offset + SHM_PAYLOAD_OFFSET > shm_ref_offset(ref) ||
        slab % SHM_UNIT != SHM_UNIT - SHM_PAYLOAD_OFFSET)
        return shm_damaged(op);
    entry->slab = (struct shm_block *)(entry->start - (ref - slab));

    uint64_t end = shapes_offset(key_size);
    for (uint32_t i = 0; i < cache->definition.component_count; i++) {
        struct shm_entry_part *part = &entry->parts[i];
        const shm_word *word = (shm_word *)(entry->start + end);
        uint64_t rank = end + WORD <= entry->bytes ? shm_load(word) : UINT32_MAX;
        end += (1 + rank) * WORD;
        if (rank > TSTAGE_MAX_RANK || end > entry->bytes)
            return shm_damaged(op);
        part->spec.dtype = cache->definition.components[i].dtype;
        part->spec.rank = (int32_t)rank;
        for (uint64_t axis = 0; axis < rank; axis++)
            part->spec.shape[axis] = (int64_t)shm_load(++word);
        if (shm_tensor_problem(&part->spec, &part->nbytes) || part->nbytes > entry->bytes)
            return shm_damaged(op);
    }
    return place_parts(entry, cache->definition.component_count, end) == entry->bytes
               ? SHM_OK
               : shm_damaged(op);
}
