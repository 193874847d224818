#include "report.h"
#include "text.h"

#include <stdlib.h>

#define SAMPLE_NS (500 * NS_PER_MS)

static bool has_tables(const struct reading *reading)
{
    size_t i;
    json_t *object;
    json_array_foreach (json_object_get(reading->document, "objects"), i, object)
        if (is_table(object))
            return true;
    return false;
}

static int status_main(const struct arguments *args)
{
    struct tstage_connect_opts opts = connect_options(args);
    struct reading first = {0}, second = {0};
    int status = reading_take(&opts, &first);
    if (status != TSTAGE_OK)
        return conclude(status);

    if (args->option[OPT_JSON]) {
        /* In ASCII, no name can speak to a terminal that shows the document. */
        json_dumpf(first.document, stdout,
                   JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
        putchar('\n');
    } else if (has_tables(&first)) {
        sleep_ns(SAMPLE_NS);
        status = reading_take(&opts, &second);
        if (status == TSTAGE_OK)
            report_print(stdout, TEXT_UNLIMITED, &second, &first);
    } else {
        report_print(stdout, TEXT_UNLIMITED, &first, &(struct reading){0});
    }
    reading_free(&first);
    reading_free(&second);
    return conclude(status);
}

const struct verb status_verb = {
    .name = "status",
    .synopsis = "",
    .summary = "Show regions, objects and clients, and who waits on whom",
    .details = "Rates and the slow side are measured over half a second.\n",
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
