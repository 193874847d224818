/* Finds the private brokers in this network namespace, which no variable or file points to. */
#pragma once

/* The sockets that bear this user's id, or for root any user's: sorted, and ending with NULL.
 * One may have ended since, or be an impostor's, so skip those that the library cannot reach. */
char **private_brokers_list(void);
void private_brokers_free(char **sockets);
