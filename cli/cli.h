/* What the verbs of the tstage command share: their description, their arguments and their end. */
#ifndef TSTAGE_CLI_H
#define TSTAGE_CLI_H

#include <tstage.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

/* Documented in tstage.1 and docs/cli.md. From 124 on, they are those of timeout(1). */
enum exit_code {
    EXIT_USAGE = 2,
    EXIT_UNAVAILABLE = 3,
    EXIT_NOT_FOUND = 4,
    EXIT_ALREADY_EXISTS = 5,
    EXIT_PERMISSION_DENIED = 6,
    EXIT_RESOURCE_EXHAUSTED = 7,
    EXIT_DATA_LOSS = 8,
    EXIT_TIMEOUT = 124,
    EXIT_NOT_STARTED = 125,
    EXIT_CANNOT_EXECUTE = 126,
    EXIT_NO_SUCH_COMMAND = 127,
    EXIT_SIGNALED = 128, /* plus the signal */
};

enum option_id {
    OPT_END,
    OPT_CAPACITY,
    OPT_COLOCATION,
    OPT_CONTAINER,
    OPT_COUNT,
    OPT_DEVICE,
    OPT_FORCE,
    OPT_GROUP,
    OPT_HELP,
    OPT_HUGETLBFS,
    OPT_INTERVAL,
    OPT_JSON,
    OPT_KEEP,
    OPT_MAX_MEMORY,
    OPT_MEMORY_LIMIT,
    OPT_ORDERED,
    OPT_OWNER,
    OPT_PAGE_SIZE,
    OPT_PAGES,
    OPT_QUOTA,
    OPT_SLOW,
    OPT_SOCKET,
    OPT_TIMEOUT,
    OPT_VERSION,
    OPT_LIMIT,
};

struct option_use {
    enum option_id id;
    const char *help;
};

/* clang-format off */
#define USE_SOCKET {OPT_SOCKET, "the broker's socket (default: $TSTAGE_SOCKET)"}
#define USE_CONTAINER {OPT_CONTAINER, "default: $TSTAGE_CONTAINER, else your own"}
#define USE_ONE_CONTAINER {OPT_CONTAINER, "only this container (default: all you may open)"}
#define USE_PATIENCE {OPT_TIMEOUT, "how long to wait for the broker (default: 5)"}
/* clang-format on */

struct arguments;

struct verb {
    const char *name;
    const char *synopsis; /* what follows the options */
    const char *summary;
    const char *details;              /* the rest of --help, or NULL */
    const struct option_use *options; /* ends with OPT_END */
    int min_operands, max_operands;
    bool takes_command;
    int (*main)(const struct arguments *args);
};

struct arguments {
    const struct verb *verb;
    const char *option[OPT_LIMIT]; /* NULL if absent; "" for a flag */
    char **operands;
    int operand_count;
    char **command; /* ends with NULL */
};

extern const struct verb check_verb, create_verb, doctor_verb, lock_verb, metrics_verb, rm_verb,
    run_verb, status_verb, top_verb, wait_verb;

/* arguments.c. Each of these exits with EXIT_USAGE on bad input. */

/* argv[0] is the verb. Answers --help and --version itself. Reorders argv. */
void arguments_parse(const struct verb *verb, int argc, char **argv, struct arguments *args);
const char *option_name(enum option_id id);
/* 0 for an absent option. */
uint64_t option_size(const struct arguments *args, enum option_id id);
uint64_t option_number(const struct arguments *args, enum option_id id);
int64_t option_duration_ns(const struct arguments *args, enum option_id id, int64_t absent_ns);
/* True if the option is `other`; false if it is `usual` or absent. */
bool option_choice(const struct arguments *args, enum option_id id, const char *usual,
                   const char *other);
/* From --container or $TSTAGE_CONTAINER; NULL stands for the user's own. Connecting would create a
 * named one with no quota, and so spoil a later `tstage create container`. */
const char *named_container(const struct arguments *args);
/* From --socket, --container and --timeout. */
struct tstage_connect_opts connect_options(const struct arguments *args);
_Noreturn void usage_error(const struct verb *verb, const char *format, ...) PRINTF_LIKE(2, 3);
void print_version(void);

/* support.c */

#define NS_PER_MS INT64_C(1000000)
#define NS_PER_S INT64_C(1000000000)

/* Writes a line to stderr, with anything that a terminal would obey escaped. */
void complain(const char *format, ...) PRINTF_LIKE(1, 2);
/* The exit code for a library status, after showing the library's message if it is a failure. */
int conclude(int status);
/* Returns `pointer`, or exits if an allocation has left it NULL. */
void *allocated(void *pointer) __attribute__((returns_nonnull));
int64_t now_ns(void);
struct timespec timespec_of(int64_t ns);
void sleep_ns(int64_t ns);

#endif
