#include "cli.h"
#include "text.h"

#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define LONGEST_DURATION_S 1e9 /* added to the clock, still fits 64 bits of nanoseconds */
#define DEFAULT_PATIENCE_NS (5 * NS_PER_S)
#define FIRST_LONG_CODE 256 /* getopt_long's codes below this are characters */
#define OPERAND_CODE 1
#define BLANKS " \t\r\n" /* those that a size may have too */

static const struct {
    const char *name;
    const char *value; /* NULL for a flag */
} known_options[OPT_LIMIT] = {
    [OPT_CAPACITY] = {"capacity", "N"},
    [OPT_COLOCATION] = {"colocation", "strict|warn"},
    [OPT_CONTAINER] = {"container", "NAME"},
    [OPT_COUNT] = {"count", "N"},
    [OPT_DEVICE] = {"device", "DEVICE"},
    [OPT_FORCE] = {"force", NULL},
    [OPT_GROUP] = {"group", "GROUP"},
    [OPT_HELP] = {"help", NULL},
    [OPT_HUGETLBFS] = {"hugetlbfs", "DIR"},
    [OPT_INTERVAL] = {"interval", "SECONDS"},
    [OPT_JSON] = {"json", NULL},
    [OPT_KEEP] = {"keep", "N"},
    [OPT_MAX_MEMORY] = {"max-memory", "SIZE"},
    [OPT_MEMORY_LIMIT] = {"memory-limit", "SIZE"},
    [OPT_ORDERED] = {"ordered", NULL},
    [OPT_OWNER] = {"owner", "USER"},
    [OPT_PAGE_SIZE] = {"page-size", "2M|1G"},
    [OPT_PAGES] = {"pages", "auto|huge|normal"},
    [OPT_QUOTA] = {"quota", "SIZE"},
    [OPT_SLOW] = {"slow", "block|skip"},
    [OPT_SOCKET] = {"socket", "PATH"},
    [OPT_TIMEOUT] = {"timeout", "SECONDS"},
    [OPT_VERSION] = {"version", NULL},
};

const char *option_name(enum option_id id)
{
    return known_options[id].name;
}

void usage_error(const struct verb *verb, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *message = text_vformat(format, values);
    va_end(values);

    complain("%s", message);
    free(message);
    fprintf(stderr, "Try 'tstage %s%s--help'.\n", verb ? verb->name : "", verb ? " " : "");
    exit(EXIT_USAGE);
}

void print_version(void)
{
    printf("tstage %s\n", tstage_version());
}

static void print_option(enum option_id id, const char *help)
{
    const char *value = known_options[id].value;
    int width = printf("  --%s %s", option_name(id), value ? value : "");
    printf("%*s%s\n", 28 - width, "", help);
}

static void print_help(const struct verb *verb)
{
    printf("Usage: tstage %s [OPTION...]%s%s\n%s.\n", verb->name, *verb->synopsis ? " " : "",
           verb->synopsis, verb->summary);
    if (verb->details)
        printf("\n%s", verb->details);
    printf("\nOptions:\n");
    for (const struct option_use *use = verb->options; use->id != OPT_END; use++)
        print_option(use->id, use->help);
    print_option(OPT_HELP, "show this text");
    print_option(OPT_VERSION, "show the release");
}

static struct option long_option(enum option_id id)
{
    return (struct option){.name = option_name(id),
                           .has_arg = known_options[id].value ? required_argument : no_argument,
                           .val = FIRST_LONG_CODE + (int)id};
}

/* getopt_long() takes any unique prefix, and so a new option could break a script. */
static void refuse_abbreviation(const struct verb *verb, const char *word, enum option_id id)
{
    if (strcspn(word, "=") != strlen("--") + strlen(option_name(id)))
        usage_error(verb, "write '%s' in full, as '--%s'", word, option_name(id));
}

/* Leaves optind at what follows the options, and the operands met on the way in argv's front. */
static void read_options(int argc, char **argv, struct arguments *args)
{
    const struct verb *verb = args->verb;
    struct option accepted[OPT_LIMIT] = {long_option(OPT_HELP), long_option(OPT_VERSION)};
    for (size_t i = 0; verb->options[i].id != OPT_END; i++)
        accepted[2 + i] = long_option(verb->options[i].id);

    /* Where only a command can follow, its first word ends the options as "--" does. */
    const char *letters = verb->takes_command && verb->max_operands == 0 ? "+:h" : "-:h";
    for (int code, word = 1; (code = getopt_long(argc, argv, letters, accepted, NULL)) != -1;
         word = optind) {
        if (code >= FIRST_LONG_CODE)
            refuse_abbreviation(verb, argv[word], code - FIRST_LONG_CODE);
        if (code == OPERAND_CODE)
            args->operands[args->operand_count++] = optarg;
        else if (code == 'h')
            args->option[OPT_HELP] = "";
        else if (code == ':' || (code >= FIRST_LONG_CODE && optarg && !*optarg))
            usage_error(verb, "'%s' needs a value", argv[word]);
        else if (code >= FIRST_LONG_CODE)
            args->option[code - FIRST_LONG_CODE] = optarg ? optarg : "";
        else if (optopt >= FIRST_LONG_CODE)
            usage_error(verb, "'--%s' takes no value", option_name(optopt - FIRST_LONG_CODE));
        else
            usage_error(verb, "%s has no option '%s'", verb->name, argv[word]);
    }
}

void arguments_parse(const struct verb *verb, int argc, char **argv, struct arguments *args)
{
    *args = (struct arguments){.verb = verb, .operands = argv};
    read_options(argc, argv, args);
    if (args->option[OPT_HELP] || args->option[OPT_VERSION]) {
        if (args->option[OPT_HELP])
            print_help(verb);
        else
            print_version();
        exit(EXIT_SUCCESS);
    }

    char **rest = argv + optind;
    if (verb->takes_command) {
        /* An operand that starts with a dash is written "-- OPERAND -- CMD". */
        if (args->operand_count < verb->min_operands && rest[0] && rest[1] &&
            strcmp(rest[1], "--") == 0) {
            args->operands[args->operand_count++] = rest[0];
            rest += 2;
        }
        args->command = rest;
    } else {
        while (*rest)
            args->operands[args->operand_count++] = *rest++;
    }

    if (args->operand_count < verb->min_operands || (verb->takes_command && !*rest))
        usage_error(verb, "%s needs %s", verb->name, verb->synopsis);
    if (args->operand_count > verb->max_operands)
        usage_error(verb, "unexpected argument '%s'", args->operands[verb->max_operands]);
}

uint64_t option_size(const struct arguments *args, enum option_id id)
{
    uint64_t bytes = 0;
    if (args->option[id] && tstage_size_parse(args->option[id], &bytes) != TSTAGE_OK)
        usage_error(args->verb, "--%s: %s", option_name(id), tstage_last_error());
    return bytes;
}

static bool is_blank(const char *text)
{
    return !text[strspn(text, BLANKS)];
}

uint64_t option_number(const struct arguments *args, enum option_id id)
{
    const char *text = args->option[id];
    if (!text)
        return 0;
    char *end;
    errno = 0;
    long long number = strtoll(text, &end, 10);
    if (errno || end == text || !is_blank(end) || number < 0)
        usage_error(args->verb, "--%s takes a whole number from 0 up, not '%s'", option_name(id),
                    text);
    return (uint64_t)number;
}

int64_t option_duration_ns(const struct arguments *args, enum option_id id, int64_t absent_ns)
{
    static const struct {
        const char *suffix;
        double seconds;
    } units[] = {{"", 1}, {"s", 1}, {"ms", 1e-3}, {"m", 60}, {"h", 3600}, {"d", 86400}};

    const char *text = args->option[id];
    if (!text)
        return absent_ns;
    char *suffix;
    double number = strtod(text, &suffix);
    const char *unit = suffix + strspn(suffix, BLANKS);
    for (size_t i = 0; suffix != text && i < COUNT_OF(units); i++) {
        double seconds = number * units[i].seconds;
        size_t length = strlen(units[i].suffix);
        if (strncasecmp(unit, units[i].suffix, length) == 0 && is_blank(unit + length) &&
            seconds >= 0 && seconds <= LONGEST_DURATION_S)
            return (int64_t)(seconds * (double)NS_PER_S);
    }
    usage_error(args->verb, "--%s takes 0 to %.0f seconds, such as 2.5, 100ms or 10m, not '%s'",
                option_name(id), LONGEST_DURATION_S, text);
}

bool option_choice(const struct arguments *args, enum option_id id, const char *usual,
                   const char *other)
{
    const char *text = args->option[id];
    if (!text || strcmp(text, usual) == 0)
        return false;
    if (strcmp(text, other) != 0)
        usage_error(args->verb, "--%s takes %s or %s, not '%s'", option_name(id), usual, other,
                    text);
    return true;
}

const char *named_container(const struct arguments *args)
{
    const char *name = args->option[OPT_CONTAINER];
    if (!name)
        name = getenv("TSTAGE_CONTAINER");
    return name && *name ? name : NULL;
}

struct tstage_connect_opts connect_options(const struct arguments *args)
{
    int64_t patience = option_duration_ns(args, OPT_TIMEOUT, DEFAULT_PATIENCE_NS);
    return TSTAGE_CONNECT_OPTS(.socket = args->option[OPT_SOCKET],
                               .container = args->option[OPT_CONTAINER],
                               .timeout_ns = patience ? patience : 1); /* 0 is the default */
}
