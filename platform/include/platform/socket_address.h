/* From a socket's path to its address.
 *
 * A private broker's path is PRIVATE_SOCKET_PREFIX, its user's id, a dash and a random number. It
 * names no file, but the abstract socket that /proc/net/unix lists as the path less its first
 * slash. Nothing can delete such a socket, and the kernel frees it with its process. It also has no
 * permissions, so each end has to check who the other is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#define SOCKET_PATH_SIZE sizeof(((struct sockaddr_un *)NULL)->sun_path)

/* Absolute, so that it comes through whatever a program does to make a path absolute. */
#define PRIVATE_SOCKET_PREFIX "/@tstage/"

static inline bool socket_is_private(const char *path)
{
    return strncmp(path, PRIVATE_SOCKET_PREFIX, strlen(PRIVATE_SOCKET_PREFIX)) == 0;
}

/* Whose a private socket claims to be. */
static inline uid_t private_socket_user(const char *path)
{
    return (uid_t)strtoul(path + strlen(PRIVATE_SOCKET_PREFIX), NULL, 10);
}

/* Returns the length for bind() or connect(). The path has to fit SOCKET_PATH_SIZE. */
static inline socklen_t socket_address(const char *path, struct sockaddr_un *address)
{
    bool abstract = socket_is_private(path);
    const char *name = abstract ? path + strlen("/@") : path;
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + abstract, name, strlen(name) + 1);
    /* The one more is a file name's last NUL, or an abstract name's first. */
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(name) + 1);
}
