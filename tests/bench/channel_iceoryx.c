/* Iceoryx at its fastest: loaned chunks, no history, and a subscriber that polls. */
#include <stdio.h>
#include <unistd.h>

#include <iceoryx_binding_c/log.h>
#include <iceoryx_binding_c/publisher.h>
#include <iceoryx_binding_c/runtime.h>
#include <iceoryx_binding_c/subscriber.h>

#include "channel.h"

static iox_pub_storage_t publisher_storage;
static iox_sub_storage_t subscriber_storage;
static iox_pub_t publisher;
static iox_sub_t subscriber;
static uint32_t chunk_bytes;

static void iceoryx_open(int side, uint64_t bytes)
{
    static const char *const lanes[] = {"out", "back"};
    char name[32];
    snprintf(name, sizeof(name), "tstage-trial-%d", (int)getpid());
    iox_set_loglevel(Iceoryx_LogLevel_Error);
    iox_runtime_init(name);
    chunk_bytes = (uint32_t)bytes;

    iox_pub_options_t publishing;
    iox_pub_options_init(&publishing);
    publishing.historyCapacity = 0;
    publisher = iox_pub_init(&publisher_storage, "tstage", "trial", lanes[side], &publishing);
    iox_sub_options_t subscribing;
    iox_sub_options_init(&subscribing);
    subscribing.historyRequest = 0;
    subscriber = iox_sub_init(&subscriber_storage, "tstage", "trial", lanes[!side], &subscribing);
    while (!iox_pub_has_subscribers(publisher))
        usleep(1000);
}

static void iceoryx_send(int lane, uint64_t value)
{
    (void)lane;
    void *chunk;
    if (iox_pub_loan_chunk(publisher, &chunk, chunk_bytes) != AllocationResult_SUCCESS)
        die("iceoryx has no chunk of %u bytes", chunk_bytes);
    write_line(chunk, value);
    iox_pub_publish_chunk(publisher, chunk);
}

static uint64_t iceoryx_receive(int lane)
{
    (void)lane;
    const void *chunk;
    while (iox_sub_take_chunk(subscriber, &chunk) != ChunkReceiveResult_SUCCESS)
        continue;
    uint64_t value = read_line(chunk);
    iox_sub_release_chunk(subscriber, chunk);
    return value;
}

static void iceoryx_close(void)
{
    iox_sub_deinit(subscriber);
    iox_pub_deinit(publisher);
}

const struct channel iceoryx_channel = {.name = "iceoryx",
                                        .open = iceoryx_open,
                                        .send = iceoryx_send,
                                        .receive = iceoryx_receive,
                                        .close = iceoryx_close};
