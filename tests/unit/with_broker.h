/* For cases that use the public library against a real broker. */
#ifndef TESTS_WITH_BROKER_H
#define TESTS_WITH_BROKER_H

#include "harness.h"

#define MUST(call) REQUIRE((call) == TSTAGE_OK)

extern tstage_broker *broker;
extern tstage_client *client;

void connect_to_new_broker(void);
void connect_to_broker_of(const char *max_memory);
tstage_client *another_client(const char *container);
void check_and_disconnect(void);
void disconnect(void);

/* Tuples of one int64 scalar. */
extern const struct tstage_spec scalar_spec;
#define OF_SCALARS(...)                                                                            \
    (&TSTAGE_OBJECT_OPTS(.components = &scalar_spec, .component_count = 1, __VA_ARGS__))
tstage_tensor *scalar_of(tstage_client *owner, int64_t value);
int put_scalar(tstage_object *queue, int64_t value);
/* Releases the tensor. */
int64_t value_of(tstage_tensor *tensor);

#endif
