#include "report.h"
#include "text.h"

#include <stdlib.h>

#define SAMPLE_NS (500 * NS_PER_MS)

static bool has_tables(const struct survey *survey)
{
    size_t i;
    json_t *object;
    for (size_t broker = 0; broker < survey->count; broker++)
        json_array_foreach (json_object_get(survey->readings[broker].document, "objects"), i,
                            object)
            if (is_table(object))
                return true;
    return false;
}

/* The first broker's document, with those of the others inside it. */
static void print_json(const struct survey *survey)
{
    json_t *document = survey->readings[0].document;
    if (survey->count > 1) {
        json_t *others = allocated(json_array());
        for (size_t i = 1; i < survey->count; i++)
            json_array_append(others, survey->readings[i].document);
        json_object_set_new(document, "other_brokers", others);
    }
    /* In ASCII, no name can speak to a terminal that shows the document. */
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
    putchar('\n');
}

static int status_main(const struct arguments *args)
{
    struct tstage_connect_opts opts = connect_options(args);
    struct survey first, second = {0};
    int status = survey_take(&opts, &first);
    if (status != TSTAGE_OK)
        return conclude(status);

    if (args->option[OPT_JSON]) {
        print_json(&first);
    } else if (has_tables(&first)) {
        sleep_ns(SAMPLE_NS);
        status = survey_take(&opts, &second);
        if (status == TSTAGE_OK)
            report_print(stdout, TEXT_UNLIMITED, &second, &first);
    } else {
        report_print(stdout, TEXT_UNLIMITED, &first, &second);
    }
    survey_free(&first);
    survey_free(&second);
    return conclude(status);
}

const struct verb status_verb = {
    .name = "status",
    .synopsis = "",
    .summary = "Show loaders, regions, objects and clients, and who waits on whom",
    .details = "Rates and the slow side are measured over half a second. Unless a socket is\n"
               "named, your private brokers are shown too.\n",
    .options =
        (const struct option_use[]){
            {OPT_JSON, "print the status document instead"},
            USE_ONE_CONTAINER,
            USE_SOCKET,
            USE_PATIENCE,
            {0},
        },
    .main = status_main,
};
