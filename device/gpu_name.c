/* The names "gpu:N" and "near:gpu:N". A canonical name has the UUID, and for host memory the node
 * too, so that a loader's worker can read it without starting CUDA. */
#include "topology.h"

#include <device/gpu.h>

#include <ctype.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define UUID_DIGITS 32

struct gpu_uuid_text gpu_uuid_text(const struct gpu_uuid *uuid)
{
    struct gpu_uuid_text name = {"GPU"};
    size_t used = strlen(name.text);
    for (size_t i = 0; i < sizeof(uuid->bytes); i++)
        used += (size_t)snprintf(name.text + used, sizeof(name.text) - used, "%s%02x",
                                 i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "",
                                 uuid->bytes[i]);
    return name;
}

/* Labels are only ever added, and without a lock, which a fork could inherit held. */
static bool make_device(enum device_kind kind, const struct gpu_uuid *uuid, int node,
                        struct device *out, struct device_problem *problem)
{
    static _Atomic(const struct gpu_label *) labels;
    const struct gpu_label *label = labels;
    while (label && !(label->node == node && gpu_uuids_equal(&label->uuid, uuid)))
        label = label->next;
    if (!label) {
        struct gpu_label *fresh = malloc(sizeof(*fresh));
        if (!fresh)
            return device_refuse(problem, "this process is out of memory");
        *fresh = (struct gpu_label){.uuid = *uuid, .node = node, .next = labels};
        snprintf(fresh->name, sizeof(fresh->name), "gpu:%s", gpu_uuid_text(uuid).text);
        snprintf(fresh->near_name, sizeof(fresh->near_name), "near:gpu:%s@%d",
                 gpu_uuid_text(uuid).text, node % DEVICE_MAX_NODES);
        while (!atomic_compare_exchange_weak(&labels, &fresh->next, fresh))
            ;
        label = fresh;
    }
    *out = (struct device){kind, node, label};
    return true;
}

bool gpu_device(const struct gpu_uuid *uuid, struct device *out, struct device_problem *problem)
{
    return make_device(DEVICE_GPU, uuid, DEVICE_NO_NODE, out, problem);
}

/* As nvidia-smi prints it, or torch, which leaves out the prefix. Returns the rest, or NULL. */
static const char *read_uuid(const char *text, struct gpu_uuid *uuid)
{
    if (strncasecmp(text, "gpu-", 4) == 0 || strncasecmp(text, "mig-", 4) == 0)
        text += 4;
    *uuid = (struct gpu_uuid){{0}};
    for (int i = 0; i < UUID_DIGITS; i++, text++) {
        text += i > 0 && *text == '-';
        if (!isxdigit((unsigned char)*text))
            return NULL;
        int digit = *text <= '9' ? *text - '0' : (*text | ' ') - 'a' + 10;
        uuid->bytes[i / 2] = (uint8_t)(uuid->bytes[i / 2] << 4 | digit);
    }
    return text;
}

static const char *read_number(const char *text, long *number)
{
    char *end = NULL;
    if (isdigit((unsigned char)*text))
        *number = strtol(text, &end, 10);
    return end;
}

/* "WHICH" or "WHICH@NODE". */
struct request {
    struct gpu_uuid uuid;
    long ordinal; /* GPU_NONE with a UUID */
    long node;
};

static bool read_request(const char *text, struct request *request)
{
    request->ordinal = GPU_NONE;
    request->node = DEVICE_NO_NODE;
    const char *rest = read_uuid(text, &request->uuid);
    rest = rest ? rest : read_number(text, &request->ordinal);
    if (rest && *rest == '@')
        rest = read_number(rest + 1, &request->node);
    return rest && !*rest && request->node < DEVICE_MAX_NODES;
}

bool gpu_parse(const char *text, enum device_kind kind, struct device *out,
               struct device_problem *problem)
{
    struct request request;
    if (!read_request(text, &request))
        return device_refuse(problem, "\"gpu:\" takes a GPU's number or its whole UUID, as in "
                                      "\"gpu:0\", and then perhaps its NUMA node, as in \"@1\"");
    int node = (int)request.node;
    if (kind == DEVICE_GPU || request.ordinal != GPU_NONE || node == DEVICE_NO_NODE) {
        const struct gpu_facts *facts = gpu_look_up(
            request.ordinal, request.ordinal == GPU_NONE ? &request.uuid : NULL, problem);
        if (!facts)
            return false;
        request.uuid = facts->uuid;
        node = node == DEVICE_NO_NODE ? facts->node : node;
        if (kind == DEVICE_NEAR_GPU && node == DEVICE_NO_NODE)
            return device_refuse(problem,
                                 "the NUMA node of this GPU (%s) is unknown, for the firmware does "
                                 "not say; name one of %s, as in \"near:gpu:%.44s@NODE\"",
                                 facts->pci_address, topology_node_list(), text);
    }
    if ((kind == DEVICE_NEAR_GPU || request.node != DEVICE_NO_NODE) &&
        !topology_node_has_memory(node))
        return device_refuse(problem,
                             "this host has no memory on node %d; name one of %s after the GPU, "
                             "as in \"near:gpu:0@NODE\"",
                             node, topology_node_list());
    return make_device(kind, &request.uuid, node, out, problem);
}

bool gpu_device_named(const char *name, struct device *out)
{
    struct device_problem ignored;
    struct request request;
    bool near = strncmp(name, "near:", 5) == 0;
    name += near ? 5 : 0;
    return strncmp(name, "gpu:", 4) == 0 && read_request(name + 4, &request) &&
           request.ordinal == GPU_NONE && near == (request.node != DEVICE_NO_NODE) &&
           make_device(near ? DEVICE_NEAR_GPU : DEVICE_GPU, &request.uuid, (int)request.node, out,
                       &ignored);
}
