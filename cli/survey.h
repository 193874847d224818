/* Readings of the broker that the options lead to and, unless a socket was named, of this user's
 * private brokers. Most loaders run on one of those. */
#pragma once

#include "reading.h"

struct survey {
    struct reading *readings;
    size_t count;
    size_t first_private; /* 0 if only private brokers answered, and else 1 */
};

/* Returns a library status, which is TSTAGE_OK if any broker has answered. A zeroed survey is an
 * empty one, and may be freed. */
int survey_take(const struct tstage_connect_opts *opts, struct survey *out);
void survey_free(struct survey *survey);

/* Its reading of the same broker as `other`, or an empty one. */
const struct reading *survey_match(const struct survey *survey, const struct reading *other);
