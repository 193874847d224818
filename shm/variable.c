/* A variable is an object's value, and nothing else. */
#include "tally.h"

static const char *definition_problem(const struct shm_definition *definition)
{
    uint64_t nbytes;
    if (definition->component_count != 1)
        return "a variable has exactly one component";
    const char *problem = shm_no_limits_problem(definition);
    return problem ? problem : shm_tensor_problem(&definition->components[0], &nbytes);
}

static void report(struct shm_op *op, const struct shm_handle *variable, struct shm_report *to)
{
    (void)op;
    to->add(to, "{sb}", "temporary", (variable->definition.flags & SHM_TEMPORARY) != 0);
}

static bool check(struct shm_tally *tally)
{
    shm_expect(tally, shm_tensor_at(tally->op, shm_load(&tally->object->shared->value)),
               "its value is malformed", tally->object->ref);
    return true;
}

const struct shm_kind shm_variable_kind = {
    .name = "variable",
    .body_bytes = sizeof(struct shm_object),
    .flags = SHM_TEMPORARY,
    .has_components = true,
    .has_value = true,
    .definition_problem = definition_problem,
    .report = report,
    .check = check,
};
