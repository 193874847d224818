/* The temporary folder in which a private broker keeps its socket and its lock file.
 *
 * The broker removes it, or else its owner does. If both were killed, a later private broker does.
 * That one goes by the lock file, which a broker marks only after it has locked it. So a file that
 * is marked and unlocked is a dead private broker's, and never that of one that is starting. */
#pragma once

#include <shm/message.h>

#define PRIVATE_FOLDER_SOCKET "tstage.sock"

/* With `for_group`, other users can reach what is in it. */
bool private_folder_make(bool for_group, struct shm_text *folder);
/* The caller holds the lock on `lock_fd`. */
void private_folder_mark(int lock_fd);
/* Removes those of this user's dead brokers from where private_folder_make() would put one. */
void private_folder_sweep(void);
