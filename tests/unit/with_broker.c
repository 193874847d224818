#include "with_broker.h"

tstage_broker *broker;
tstage_client *client;
const struct tstage_spec scalar_spec = {.dtype = TSTAGE_INT64};

tstage_client *another_client(const char *container)
{
    tstage_client *other;
    MUST(tstage_connect(
        &TSTAGE_CONNECT_OPTS(.socket = tstage_broker_socket(broker), .container = container),
        &other));
    return other;
}

void connect_to_broker_of(const char *max_memory)
{
    const char *args[] = {"--max-memory", max_memory, NULL};
    MUST(tstage_broker_start(&TSTAGE_BROKER_OPTS(.program = getenv("TSTAGED"), .args = args),
                             &broker));
    client = another_client(NULL);
}

void connect_to_new_broker(void)
{
    connect_to_broker_of("1G");
}

void check_and_disconnect(void)
{
    if (tstage_check(client, TSTAGE_FOREVER) != TSTAGE_OK)
        CU_assertImplementation(false, __LINE__, tstage_last_error(), __FILE__, "", CU_FALSE);
    disconnect();
}

void disconnect(void)
{
    tstage_close(client);
    tstage_broker_stop(broker);
}

tstage_tensor *scalar_of(tstage_client *owner, int64_t value)
{
    tstage_tensor *tensor;
    MUST(tstage_tensor_alloc(owner, &scalar_spec, NULL, &tensor));
    *(int64_t *)tstage_tensor_data(tensor) = value;
    return tensor;
}

int put_scalar(tstage_object *queue, int64_t value)
{
    tstage_tensor *tensor = scalar_of(client, value);
    int status = tstage_queue_put(queue, &tensor, 1, 0);
    tstage_tensor_release(tensor);
    return status;
}

int64_t value_of(tstage_tensor *tensor)
{
    int64_t value = *(int64_t *)tstage_tensor_data(tensor);
    tstage_tensor_release(tensor);
    return value;
}
