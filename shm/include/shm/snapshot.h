/* Snapshots. Each function is one attempt (op.h) that takes the locks it needs. */
#pragma once

#include <shm/kind.h>

/* With *version 0 it takes the next number. After SHM_OK the tensors have been given away. */
enum shm_status shm_snapshot_publish(struct shm_op *op, const struct shm_handle *snapshot,
                                     int64_t *version, const struct shm_tuple *tuple);
/* Reads the newest version once that is above *version, and sets *version to it. */
enum shm_status shm_snapshot_latest(struct shm_op *op, const struct shm_handle *snapshot,
                                    int64_t *version, struct shm_read *read);
enum shm_status shm_snapshot_get(struct shm_op *op, const struct shm_handle *snapshot,
                                 int64_t version, struct shm_read *read);
enum shm_status shm_snapshot_versions(struct shm_op *op, const struct shm_handle *snapshot,
                                      int64_t versions[TSTAGE_MAX_VERSIONS], size_t *count);
enum shm_status shm_snapshot_rewind(struct shm_op *op, const struct shm_handle *snapshot,
                                    int64_t version);
