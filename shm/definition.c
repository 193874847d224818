#include <shm/definition.h>

#include <string.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[SHM_DTYPE_LIMIT] = {
    [TSTAGE_BOOL] = {"bool", 1},
    [TSTAGE_INT8] = {"int8", 1},
    [TSTAGE_INT16] = {"int16", 2},
    [TSTAGE_INT32] = {"int32", 4},
    [TSTAGE_INT64] = {"int64", 8},
    [TSTAGE_UINT8] = {"uint8", 1},
    [TSTAGE_UINT16] = {"uint16", 2},
    [TSTAGE_UINT32] = {"uint32", 4},
    [TSTAGE_UINT64] = {"uint64", 8},
    [TSTAGE_FLOAT16] = {"float16", 2},
    [TSTAGE_BFLOAT16] = {"bfloat16", 2},
    [TSTAGE_FLOAT32] = {"float32", 4},
    [TSTAGE_FLOAT64] = {"float64", 8},
    [TSTAGE_COMPLEX64] = {"complex64", 8},
    [TSTAGE_COMPLEX128] = {"complex128", 16},
    [TSTAGE_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [TSTAGE_FLOAT8_E5M2] = {"float8_e5m2", 1},
};

const char *shm_dtype_name(int32_t dtype)
{
    return dtype > 0 && dtype < SHM_DTYPE_LIMIT ? dtypes[dtype].name : NULL;
}

size_t shm_dtype_size(int32_t dtype)
{
    return USUALLY((uint32_t)dtype < SHM_DTYPE_LIMIT) ? dtypes[dtype].size : 0;
}

const char *shm_declaration_problem(const struct tstage_spec *spec)
{
    if (!shm_dtype_name(spec->dtype))
        return "its dtype is unknown";
    if (spec->rank < -1 || spec->rank > TSTAGE_MAX_RANK)
        return "its rank is not from 0 to 8";
    for (int32_t i = 0; i < spec->rank; i++)
        if (spec->shape[i] < -1)
            return "a size is negative, and only -1 stands for any size";
    return NULL;
}

const char *shm_tensor_problem(const struct tstage_spec *spec, uint64_t *nbytes)
{
    uint64_t bytes = shm_dtype_size(spec->dtype);
    if (bytes == 0)
        return "its dtype is unknown";
    if (spec->rank < 0 || spec->rank > TSTAGE_MAX_RANK)
        return "its rank is not from 0 to 8";

    /* A size of 0 does not excuse the others, for strides are still computed from them. */
    bool empty = false;
    for (int32_t i = 0; i < spec->rank; i++) {
        if (spec->shape[i] < 0)
            return "a size is negative";
        if (spec->shape[i] == 0)
            empty = true;
        else if (__builtin_mul_overflow(bytes, (uint64_t)spec->shape[i], &bytes) ||
                 bytes > INT64_MAX)
            return "its size in bytes overflows 63 bits";
    }
    *nbytes = empty ? 0 : bytes;
    return NULL;
}

bool shm_specs_agree(const struct tstage_spec *a, const struct tstage_spec *b)
{
    if (a->dtype != b->dtype)
        return false;
    if (a->rank != b->rank)
        return a->rank < 0 || b->rank < 0;
    for (int32_t i = 0; i < a->rank; i++)
        if (RARELY(a->shape[i] != b->shape[i]) && a->shape[i] >= 0 && b->shape[i] >= 0)
            return false;
    return true;
}

static bool specs_equal(const struct tstage_spec *a, const struct tstage_spec *b)
{
    return a->dtype == b->dtype && a->rank == b->rank &&
           (a->rank <= 0 || memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t)) == 0);
}

bool shm_definitions_equal(const struct shm_definition *a, const struct shm_definition *b)
{
    bool equal = a->kind == b->kind && a->flags == b->flags && a->capacity == b->capacity &&
                 a->memory_limit == b->memory_limit && a->component_count == b->component_count &&
                 strcmp(a->device, b->device) == 0;
    for (uint32_t i = 0; equal && i < a->component_count; i++)
        equal = specs_equal(&a->components[i], &b->components[i]);
    return equal;
}
