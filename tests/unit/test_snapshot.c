/* Snapshots, through the public library. */
#include "with_broker.h"

#include <string.h>

static tstage_object *open_snapshot(uint64_t keep)
{
    tstage_object *snapshot;
    connect_to_new_broker();
    MUST(tstage_snapshot_open(client, "s", OF_SCALARS(.capacity = keep), &snapshot));
    return snapshot;
}

static int publish(tstage_object *snapshot, int64_t *version, int64_t value)
{
    tstage_tensor *tensor = scalar_of(client, value);
    int status = tstage_snapshot_publish(snapshot, version, &tensor, 1, 0);
    tstage_tensor_release(tensor);
    return status;
}

static void compare_with_a_model(size_t keep)
{
    tstage_object *snapshot = open_snapshot(keep);
    int64_t kept[TSTAGE_MAX_VERSIONS + 1] = {0}, listed[TSTAGE_MAX_VERSIONS], reached = 0;
    size_t count = 0, listed_count;
    for (int step = 0; step < 5000; step++) {
        uint64_t action = random_below(100);
        int64_t near = reached + (int64_t)random_below(8) - 4, version = action < 30 ? 0 : near;
        int64_t newest = count ? kept[count - 1] : 0;
        tstage_tensor *tensor;
        if (action < 60) {
            int64_t number = version ? version : reached + 1;
            REQUIRE(publish(snapshot, &version, -number) ==
                    (number > reached ? TSTAGE_OK : TSTAGE_INVALID_ARGUMENT));
            if (number > reached)
                REQUIRE((kept[count++] = reached = number) == version);
            if (count > keep)
                memmove(kept, kept + 1, --count * sizeof(*kept));
        } else if (action < 65 && near >= 0) {
            MUST(tstage_snapshot_rewind(snapshot, near, 0));
            while (count > 0 && kept[count - 1] > near)
                count--;
            reached = near < reached ? near : reached;
        } else if (action < 80) {
            int status = tstage_snapshot_latest(snapshot, near, &version, &tensor, 1, 0);
            REQUIRE(status == (count && newest > near ? TSTAGE_OK : TSTAGE_TIMEOUT));
            REQUIRE(status != TSTAGE_OK || (version == newest && value_of(tensor) == -newest));
        } else {
            bool is_kept = false;
            for (size_t i = 0; i < count; i++)
                is_kept |= kept[i] == near;
            REQUIRE(tstage_snapshot_get(snapshot, near, &tensor, 1, 0) ==
                    (is_kept ? TSTAGE_OK : TSTAGE_NOT_FOUND));
            REQUIRE(!is_kept || value_of(tensor) == -near);
        }
        MUST(tstage_snapshot_versions(snapshot, 0, listed, &listed_count));
        REQUIRE(listed_count == count && memcmp(listed, kept, count * sizeof(*kept)) == 0);
    }
    tstage_object_close(snapshot);
    check_and_disconnect();
}

static void snapshots_agree_with_a_model(void)
{
    compare_with_a_model(1);
    compare_with_a_model(3);
    compare_with_a_model(TSTAGE_MAX_VERSIONS);
}

static void a_version_that_is_held_outlives_its_place(void)
{
    tstage_object *snapshot = open_snapshot(1);
    tstage_tensor *held;
    MUST(publish(snapshot, NULL, 7));
    MUST(tstage_snapshot_latest(snapshot, 0, NULL, &held, 1, 0));
    for (int i = 0; i < 100; i++)
        MUST(publish(snapshot, NULL, 8));
    CU_ASSERT(tstage_tensor_readonly(held) && value_of(held) == 7);

    MUST(publish(snapshot, &(int64_t){INT64_MAX}, 9));
    CU_ASSERT(publish(snapshot, NULL, 10) == TSTAGE_INVALID_ARGUMENT);
    MUST(tstage_object_finish(snapshot, 0));
    CU_ASSERT(tstage_snapshot_latest(snapshot, INT64_MAX, NULL, &held, 1, TSTAGE_FOREVER) ==
              TSTAGE_END_OF_SEQUENCE);
    tstage_object_close(snapshot);
    check_and_disconnect();
}

const struct test_case test_cases[] = {
    CASE(snapshots_agree_with_a_model),
    CASE(a_version_that_is_held_outlives_its_place),
    {0},
};
