/* A container's names, and the life of the objects behind them. */
#pragma once

#include "member.h"
#include "region.h"

int object_open(struct member *member, const struct shm_request *request, struct answer *answer);
/* The member has closed the object. Id 0: it made no handle of its latest open or create. */
void object_closed(struct member *member, uint64_t id);
int object_create(struct member *member, const struct shm_request *request, struct answer *answer);
void object_destroy(struct container *container, struct object *object);
int object_destroy_requested(struct member *member, const struct shm_request *request,
                             struct answer *answer);
/* Moves the object on, and perhaps frees it, if nobody has it open. */
void object_review(struct container *container, struct object *object);
/* Tidies up to *budget blocks, and leaves the rest to a survey. */
void object_tidy(struct container *container, const struct object *object, int64_t *budget);
bool objects_lie_in(const struct container *container, const struct region *region);
void objects_review(struct container *container);
/* The first only reads, so a container that fails it is left as it was found. It returns 0, ENOMEM
 * or EBADMSG. */
int objects_restore(struct container *container);
void objects_take_over(struct container *container);
