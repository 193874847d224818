/* A deliberately broken recovery, for the driver to catch: it frees a dead client's locks without
 * settling its journal. The linker puts it in the real one's place. */
#include <shm/txn.h>

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's name
bool __wrap_shm_journal_settle(struct shm_space *space, struct shm_lane *lane);

bool __wrap_shm_journal_settle(struct shm_space *space, struct shm_lane *lane)
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
{
    (void)space;
    shm_store(&lane->step_count, 0);
    return true;
}
