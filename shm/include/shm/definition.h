/* What objects and tensors are declared to be, and the text forms that users read and type. */
#pragma once

#include <shm/layout.h>

#define SHM_DTYPE_LIMIT (TSTAGE_FLOAT8_E5M2 + 1)
#define SHM_DEVICE_TEXT 56
#define SHM_MAX_CONTAINER_NAME 80

#define SHM_COMMON_FLAGS (TSTAGE_EPHEMERAL | TSTAGE_COLOCATION_WARN)
#define SHM_PUBLIC_FLAGS (SHM_COMMON_FLAGS | TSTAGE_ORDERED | TSTAGE_SKIP_SLOW)
#define SHM_TEMPORARY (UINT32_C(1) << 31) /* a variable that goes with its creator */

/* Stored with its object, and sent in messages, only as far as its last component. */
struct shm_definition {
    uint32_t kind; /* enum tstage_kind */
    uint32_t flags;
    uint64_t capacity;
    uint64_t memory_limit;
    uint32_t component_count;
    uint32_t place;
    char name[TSTAGE_MAX_NAME + 1];
    char device[SHM_DEVICE_TEXT];
    struct tstage_spec components[TSTAGE_MAX_COMPONENTS];
};

static inline size_t shm_definition_size(uint32_t component_count)
{
    return offsetof(struct shm_definition, components) +
           component_count * sizeof(struct tstage_spec);
}

/* Text that a function returns by value, so that several fit in one printf. */
struct shm_text {
    char text[400];
};

/* Appends as much as fits. */
__attribute__((format(printf, 2, 3))) void shm_text_add(struct shm_text *text, const char *format,
                                                        ...);

/* NULL and 0 for an unknown value. */
const char *shm_dtype_name(int32_t dtype);
size_t shm_dtype_size(int32_t dtype);

/* Each returns NULL for what is valid, and otherwise what is wrong with it. */
const char *shm_name_problem(const char *name, size_t limit);
const char *shm_declaration_problem(const struct tstage_spec *spec);
const char *shm_tensor_problem(const struct tstage_spec *spec, uint64_t *nbytes);
const char *shm_definition_problem(const struct shm_definition *definition);

/* Multiplies a tensor's bytes so far by one of its sizes. A result of 0 means that the tensor is
 * empty or invalid, and shm_tensor_problem() tells which. */
static inline uint64_t shm_grow_size(uint64_t bytes, int64_t size)
{
    int64_t product;
    if (RARELY(__builtin_mul_overflow((int64_t)bytes, size, &product)) || RARELY(product < 0))
        return 0;
    return (uint64_t)product;
}

/* Whether two specs can describe one tensor; what either leaves open matches anything. */
bool shm_specs_agree(const struct tstage_spec *a, const struct tstage_spec *b);
bool shm_definitions_equal(const struct shm_definition *a, const struct shm_definition *b);

struct shm_text shm_spec_text(const struct tstage_spec *spec);
struct shm_text shm_definition_text(const struct shm_definition *definition);
struct shm_text shm_bytes_text(uint64_t bytes);
/* Quotes any bytes so that they are safe on a terminal. */
struct shm_text shm_quote(const char *bytes);

bool shm_size_parse(const char *text, uint64_t *bytes);
