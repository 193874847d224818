#include <shm/format.h>
#include <shm/message.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct shm_request shm_request_new(enum shm_request_type type)
{
    return (struct shm_request){.protocol = SHM_PROTOCOL_VERSION,
                                .layout = SHM_LAYOUT_VERSION,
                                .type = type,
                                .features = SHM_INCOMPATIBLE_FEATURES,
                                .ring_line_bytes = shm_ring_line_bytes()};
}

const char *shm_request_problem(const struct shm_request *request, size_t length)
{
    if (length >= offsetof(struct shm_request, type) &&
        (request->protocol != SHM_PROTOCOL_VERSION || request->layout != SHM_LAYOUT_VERSION))
        return "its protocol or layout version is not the broker's. Run the broker and the library "
               "of one release";
    if (length != sizeof(*request))
        return "it has the wrong length";
    if (request->ring_line_bytes != shm_ring_line_bytes())
        return "its library was built for another size of cache line. Run the broker and the "
               "library of one build";
    if (request->type < SHM_ASK_STATUS || request->type > SHM_TELL_USING_GPU)
        return "its type is unknown";
    if (!memchr(request->name, 0, sizeof(request->name)))
        return "its name does not end";
    if (!memchr(request->gpu_device, 0, sizeof(request->gpu_device)) ||
        (request->gpu_device[0] && shm_name_problem(request->gpu_device, SHM_DEVICE_TEXT)))
        return "its device is not text";
    if (!request->name[0])
        return NULL;
    bool names_container = request->type <= SHM_ASK_ATTACH;
    return shm_name_problem(request->name,
                            names_container ? SHM_MAX_CONTAINER_NAME : TSTAGE_MAX_NAME);
}

struct shm_text shm_user_socket(void)
{
    struct shm_text path = {""};
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    /* su and sudo can leave another user's folder in the environment. */
    if (runtime && runtime[0] == '/' && access(runtime, W_OK | X_OK) == 0)
        shm_text_add(&path, "%s/tstage/tstage.sock", runtime);
    else
        shm_text_add(&path, "/tmp/tstage-%u/tstage.sock", geteuid());
    return path;
}
