/* The socket's place in the file system. A lock file beside it, which the kernel unlocks when its
 * broker dies, tells a live socket from a stale one without a race between two starters. */
#pragma once

#include "broker.h"

#include <sys/stat.h>
#include <sys/un.h>

struct listener {
    struct broker *broker;
    struct watch socket;
    struct sockaddr_un address;
    char lock_path[sizeof(((struct sockaddr_un *)NULL)->sun_path) + sizeof(".lock")];
    struct shm_text private_folder;
    struct stat lock_file, socket_file; /* with no links until they are ours */
    int spare_fd;
};

#define LISTENER_INIT(its_broker)                                                                  \
    {                                                                                              \
        .broker = (its_broker), .socket.fd = -1, .address.sun_family = AF_UNIX                     \
    }

bool listener_open(struct listener *listener);
bool listener_made_folder(struct listener *listener);
void listener_close(struct listener *listener);
