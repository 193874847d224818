/* Makes caches give up entries when there is no other memory for an allocation. */
#pragma once

#include "member.h"
#include "region_job.h"

/* The bytes that caches hold and that could help the job. 0 if all of them would not be enough. */
uint64_t eviction_could_gain(const struct region_job *job);
/* Evicts from one cache, and answers later. The client asks again if that was too little. */
int eviction_request(struct member *member, const struct shm_request *request,
                     struct answer *answer);
