#include "departure.h"
#include "objects.h"

#include <shm/recovery.h>

/* Ends the client's part in an object, other than having it open. The object may be freed. */
static void withdraw(struct container *container, struct object *object, uint32_t client)
{
    const struct shm_kind *kind = object->handle.kind;
    struct shm_op op;
    container_op(container, &op);
    if (kind->withdraw)
        kind->withdraw(&object->handle, client);
    if (kind->tidy && object->state == OBJECT_NAMED &&
        !container_succeeded(container, kind->tidy(&op, &object->handle)))
        container_request_collection(container);
    if (object->handle.definition.flags & SHM_TEMPORARY && object->creator == client)
        object_destroy(container, object);
    else
        object_review(container, object);
}

void member_shut_down(struct member *member)
{
    struct container *container = member->container;
    if (member->shut_down || container_is_damaged(container))
        return;
    member->shut_down = true;
    EACH_SAFELY (struct object, object, &container->catalog.objects)
        withdraw(container, object, member->id);
}

static void recover(struct container *container, uint32_t client, bool holds_nothing)
{
    uint32_t slot = shm_client_slot(client);
    struct shm_op op;
    container_op(container, &op);
    if (!holds_nothing && !container_succeeded(container, shm_recover_updates(&op, client)))
        return;
    EACH_SAFELY (struct object, object, &container->catalog.objects) {
        if (shm_set_has(&object->handle.shared->open_by, slot)) {
            shm_recover_object(&object->handle, client);
            shm_set_remove(&object->handle.shared->open_by, slot);
        }
        withdraw(container, object, client);
    }
    if (holds_nothing) {
        member_vacate_slot(container, slot);
    } else {
        shm_set_add(&container->dead_slots, slot);
        container_request_collection(container);
    }
}

bool any_member(const struct broker *broker)
{
    const struct container *container;
    EACH_CONTAINER (container, broker)
        if (!TAILQ_EMPTY(&container->members))
            return true;
    return false;
}

void member_depart(struct member *member, bool holds_nothing)
{
    struct container *container = member->container;
    uint32_t client = member->id;
    container->inherited_members -= !member->connection;
    member_free(member);
    if (!container_is_damaged(container)) {
        shm_fetch_add(&container->space.root->clients_died, !holds_nothing);
        recover(container, client, holds_nothing);
    }
    if (container->broker->options.exit_when_idle && !any_member(container->broker))
        container->broker->loop.stopping = true;
}
