#include "survey.h"
#include "private_brokers.h"

#include <stdlib.h>
#include <string.h>

#define NO_PATIENCE_NS 1

static void insert(struct survey *survey, size_t index, const struct reading *reading)
{
    struct reading *all = allocated(realloc(survey->readings, (survey->count + 1) * sizeof(*all)));
    memmove(&all[index + 1], &all[index], (survey->count - index) * sizeof(*all));
    all[index] = *reading;
    survey->readings = all;
    survey->count++;
}

static void add_private_brokers(struct survey *survey, struct tstage_connect_opts opts)
{
    char **sockets = private_brokers_list();
    opts.timeout_ns = NO_PATIENCE_NS;
    for (char **socket = sockets; *socket; socket++) {
        struct reading reading;
        opts.socket = *socket;
        if (reading_take(&opts, &reading) == TSTAGE_OK)
            insert(survey, survey->count, &reading);
    }
    private_brokers_free(sockets);
}

int survey_take(const struct tstage_connect_opts *opts, struct survey *out)
{
    *out = (struct survey){0};
    const char *named = opts->socket ? opts->socket : getenv("TSTAGE_SOCKET");
    if (!named || !*named)
        add_private_brokers(out, *opts);

    struct tstage_connect_opts usual = *opts;
    if (out->count > 0)
        usual.timeout_ns = NO_PATIENCE_NS;
    struct reading reading;
    int status = reading_take(&usual, &reading);
    if (status == TSTAGE_OK) {
        insert(out, 0, &reading);
        out->first_private = 1;
    }
    return out->count > 0 ? TSTAGE_OK : status;
}

void survey_free(struct survey *survey)
{
    for (size_t i = 0; i < survey->count; i++)
        reading_free(&survey->readings[i]);
    free(survey->readings);
    *survey = (struct survey){0};
}

static const json_t *socket_of(const struct reading *reading)
{
    return json_object_get(json_object_get(reading->document, "broker"), "socket");
}

const struct reading *survey_match(const struct survey *survey, const struct reading *other)
{
    static const struct reading empty;
    for (size_t i = 0; i < survey->count; i++)
        if (json_equal(socket_of(&survey->readings[i]), socket_of(other)))
            return &survey->readings[i];
    return &empty;
}
