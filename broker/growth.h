/* When a container grows, by how much, and on which pages. One region is filled at a time, a step
 * in each turn of the loop, so that a request for gigabytes delays no recovery. */
#pragma once

#include "member.h"

/* Whether the options allow hugetlb pages, or else the other kinds. */
bool growth_may_use(const struct broker *broker, bool hugetlb);
int growth_create_root(struct container *container, struct answer *answer);
int growth_request(struct member *member, const struct shm_request *request, struct answer *answer);
/* Does a bounded amount of work. False if there was none. */
bool growth_step(struct broker *broker);
