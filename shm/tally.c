#include "tally.h"

#include <inttypes.h>

bool shm_expect(struct shm_tally *tally, bool holds, const char *what, shm_ref where)
{
    if (!holds && !tally->finding.text[0])
        shm_text_add(&tally->finding, "%s (region %" PRIu32 ", offset %" PRIu64 ")", what,
                     shm_ref_region(where), shm_ref_offset(where));
    return holds;
}

bool shm_expect_owned(struct shm_tally *tally, const struct shm_block *block, shm_ref ref)
{
    tally->steps--;
    return shm_expect(tally, block && shm_load(&block->owner) == shm_contents_owner(tally->object),
                      "it refers to a block that it does not own", ref);
}

bool shm_expect_ring(struct shm_tally *tally, shm_ref ref, struct shm_ring *ring)
{
    *ring = (struct shm_ring){0};
    bool sound = shm_ring_at(tally->op, ref, ring) == SHM_OK;
    shm_expect(tally, sound, "a ring is malformed", ref);
    return sound && shm_expect_owned(tally, ring->block, ref);
}

bool shm_tally_tuple(struct shm_tally *tally, shm_ref head, struct shm_sums *sums)
{
    struct shm_tuple tuple;
    if (!shm_expect(tally, shm_tuple_load(tally->op, tally->object, head, &tuple) == SHM_OK,
                    "a tuple is malformed", head))
        return false;
    SHM_EACH_COMPONENT (i, tuple.present) {
        struct tstage_spec spec;
        shm_tensor_spec(tuple.parts[i], &spec);
        if (!shm_expect(tally, shm_specs_agree(&spec, &tally->object->definition.components[i]),
                        "a tensor does not match the definition", head))
            return false;
        tally->steps--;
        sums->blocks++;
    }
    sums->tuples++;
    sums->bytes += tuple.bytes;
    return true;
}
