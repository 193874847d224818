/* The document that docs/status.md describes. */
#pragma once

#include "container.h"

int status_report(struct broker *broker, const struct peer *peer, struct container *only,
                  struct answer *answer);
