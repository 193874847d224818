/* Takes turns between connections, postponed requests and upkeep. */
#pragma once

#include "restore.h"

void server_accept(struct broker *broker, int fd);
void server_run(struct broker *broker, struct restore *restore);
void server_close(struct broker *broker);
