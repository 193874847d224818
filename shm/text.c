/* Names, sizes and definitions as users type and read them. */
#include <shm/kind.h>

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

void shm_text_add(struct shm_text *text, const char *format, ...)
{
    size_t used = strlen(text->text);
    va_list arguments;
    va_start(arguments, format);
    int wanted = vsnprintf(text->text + used, sizeof(text->text) - used, format, arguments);
    va_end(arguments);
    if (wanted < 0 || (size_t)wanted < sizeof(text->text) - used)
        return;

    /* The cut must not fall inside a character. */
    size_t end = sizeof(text->text) - sizeof("...");
    while ((text->text[end] & 0xc0) == 0x80)
        end--;
    memset(text->text + end, '.', sizeof(text->text) - 1 - end);
}

/* The length of the UTF-8 character at `text`; 0 if it is malformed or a control character. The C
 * library's decoders follow the process's locale, which a library may not set. */
static size_t printable_length(const char *text)
{
    static const uint32_t smallest[] = {0, 0x20, 0xa0, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    size_t length = bytes[0] < 0x80 ? 1 : (size_t)__builtin_clz(~((uint32_t)bytes[0] << 24));
    if (length > 4 || (bytes[0] & 0xc0) == 0x80)
        return 0;
    uint32_t code = length == 1 ? bytes[0] : bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code < 0xe000;
    return code >= smallest[length] && code != 0x7f && code <= 0x10ffff && !surrogate ? length : 0;
}

const char *shm_name_problem(const char *name, size_t limit)
{
    if (!name || !name[0])
        return "it is empty";
    if (strnlen(name, limit + 1) > limit)
        return limit == TSTAGE_MAX_NAME ? "it is longer than 255 bytes"
                                        : "it is longer than 80 bytes";
    for (size_t length; *name; name += length) {
        length = printable_length(name);
        if (length == 0)
            return "it has a control character, or is not UTF-8";
    }
    return NULL;
}

struct shm_text shm_quote(const char *bytes)
{
    struct shm_text quoted = {"'"};
    for (size_t shown = 0; bytes && *bytes && shown < sizeof(quoted.text); shown++) {
        size_t length = printable_length(bytes);
        if (length > 0)
            shm_text_add(&quoted, "%.*s", (int)length, bytes);
        else
            shm_text_add(&quoted, "\\x%02x", (unsigned char)*bytes);
        bytes += length > 0 ? length : 1;
    }
    shm_text_add(&quoted, "'");
    return quoted;
}

SLOW_PATH struct shm_text shm_spec_text(const struct tstage_spec *spec)
{
    struct shm_text text = {""};
    const char *dtype = shm_dtype_name(spec->dtype);
    if (dtype)
        shm_text_add(&text, "%s", dtype);
    else
        shm_text_add(&text, "dtype %" PRId32, spec->dtype);
    if (spec->rank < -1 || spec->rank > TSTAGE_MAX_RANK)
        shm_text_add(&text, " of rank %" PRId32, spec->rank);
    if (spec->rank < 0 || spec->rank > TSTAGE_MAX_RANK)
        return text;
    shm_text_add(&text, "[");
    for (int32_t i = 0; i < spec->rank; i++)
        shm_text_add(&text, "%s%" PRId64, i ? ", " : "", spec->shape[i]);
    shm_text_add(&text, "]");
    return text;
}

struct shm_text shm_definition_text(const struct shm_definition *definition)
{
    const struct shm_kind *kind = shm_kind_of(definition->kind);
    uint32_t flags = definition->flags;
    struct shm_text text = {""};
    shm_text_add(&text, "%s%s%s%s on %s", flags & TSTAGE_EPHEMERAL ? "ephemeral " : "",
                 flags & TSTAGE_ORDERED ? "ordered " : "",
                 flags & SHM_TEMPORARY ? "temporary " : "", kind->name, definition->device);
    if (kind->describe)
        kind->describe(definition, &text);
    if (flags & TSTAGE_COLOCATION_WARN)
        shm_text_add(&text, ", colocation=warn");
    for (uint32_t i = 0; i < definition->component_count; i++)
        shm_text_add(&text, "%s%s", i ? ", " : ", of ",
                     shm_spec_text(&definition->components[i]).text);
    return text;
}

SLOW_PATH struct shm_text shm_bytes_text(uint64_t bytes)
{
    struct shm_text text = {""};
    int power = bytes ? (63 - __builtin_clzll(bytes)) / 10 : 0;
    if (power == 0) {
        shm_text_add(&text, "%" PRIu64 " bytes", bytes);
        return text;
    }
    /* Integers, because the locale decides how printf writes a fraction. */
    uint64_t tenths = ((bytes >> (10 * power - 10)) * 10 + 512) / 1024;
    shm_text_add(&text, "%" PRIu64, tenths / 10);
    if (tenths % 10)
        shm_text_add(&text, ".%" PRIu64, tenths % 10);
    shm_text_add(&text, " %ciB", "KMGTPE"[power - 1]);
    return text;
}

bool shm_size_parse(const char *text, uint64_t *bytes)
{
    static const char blanks[] = " \t\r\n";
    static const char prefixes[] = "kKmMgGtTpP";
    long double value = 0;
    long double divisor = 1;
    bool in_fraction = false;
    int digits = 0;
    for (text += strspn(text, blanks);; text++) {
        if (*text >= '0' && *text <= '9') {
            value = value * 10 + (*text - '0');
            divisor *= in_fraction ? 10 : 1;
            digits++;
        } else if (*text == '.' && !in_fraction) {
            in_fraction = true;
        } else {
            break;
        }
    }

    text += strspn(text, blanks);
    const char *prefix = *text ? strchr(prefixes, *text) : NULL;
    if (prefix) {
        value *= (long double)(UINT64_C(1024) << 10 * ((prefix - prefixes) / 2));
        text += strncasecmp(text + 1, "i", 1) == 0 ? 2 : 1;
    }
    text += strncasecmp(text, "b", 1) == 0;
    value /= divisor;
    if (digits == 0 || digits > 40 || text[strspn(text, blanks)] || value > (long double)INT64_MAX)
        return false;
    if (!prefix && value != (long double)(uint64_t)value)
        return false;
    *bytes = (uint64_t)value;
    return true;
}
