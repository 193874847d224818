#include "private_brokers.h"
#include "cli.h"
#include "text.h"

#include <platform/socket_address.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The kernel lists an abstract socket as "@NAME". These flags and this type are those of a
 * listening SOCK_SEQPACKET: each connection that it has accepted is listed under its name too. */
#define LISTENER_LINE "%*s %*s %*s 00010000 0005 %*s %*s %107s"

static bool is_listed(const char *socket)
{
    return socket_is_abstract(socket) && !socket_is_twin(socket) &&
           (geteuid() == 0 || abstract_socket_user(socket) == geteuid());
}

static int compare_sockets(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

char **private_brokers_list(void)
{
    char **sockets = allocated(malloc(sizeof(*sockets)));
    size_t count = 0;
    FILE *table = fopen("/proc/net/unix", "re");
    for (char line[256]; table && fgets(line, sizeof(line), table);) {
        char socket[1 + SOCKET_PATH_SIZE] = "/";
        if (sscanf(line, LISTENER_LINE, socket + 1) == 1 && is_listed(socket)) {
            sockets = allocated(realloc(sockets, (count + 2) * sizeof(*sockets)));
            sockets[count++] = text_format("%s", socket);
        }
    }
    if (table)
        fclose(table);
    qsort(sockets, count, sizeof(*sockets), compare_sockets);
    sockets[count] = NULL;
    return sockets;
}

void private_brokers_free(char **sockets)
{
    for (char **socket = sockets; *socket; socket++)
        free(*socket);
    free(sockets);
}
