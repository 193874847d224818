/* Fills one tensor from many places in one call, which is how the DataLoader builds a batch. */
#include "native.h"

static int write_bytes(struct tensor *target, uint64_t offset, const void *data, int64_t size)
{
    const struct tstage_spec spec = {.dtype = TSTAGE_UINT8, .rank = 1, .shape = {size}};
    tstage_tensor *source;
    if (CALL(tstage_tensor_wrap(target->client->handle, &spec, data, NULL, &source)) < 0)
        return -1;
    int result = CALL(tstage_tensor_write(target->handle, offset, source));
    CALL_VOID(tstage_tensor_release(source));
    return result;
}

/* A piece is (offset, source, size). Its source is bytes, or an address that the caller vouches
 * for: for a small torch tensor, a DLPack export would cost more than the copy. */
static int write_piece(struct tensor *target, PyObject *piece)
{
    unsigned long long offset;
    PyObject *source;
    long long size;
    if (!PyArg_ParseTuple(piece, "KOL", &offset, &source, &size))
        return -1;
    const void *data = PyBytes_Check(source) ? PyBytes_AsString(source) : PyLong_AsVoidPtr(source);
    if (!data && PyErr_Occurred())
        return -1;
    return write_bytes(target, offset, data, size);
}

PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *target, *pieces;
    if (!PyArg_ParseTuple(args, "O!O!", tensor_type, &target, &PyList_Type, &pieces))
        return NULL;
    if (tensor_enter((struct tensor *)target) < 0)
        return NULL;
    int result = 0;
    for (Py_ssize_t i = 0; result == 0 && i < PyList_Size(pieces); i++) {
        PyObject *piece = Py_NewRef(PyList_GetItem(pieces, i));
        result = write_piece((struct tensor *)target, piece);
        Py_DECREF(piece);
    }
    tensor_leave((struct tensor *)target);
    return none_unless_failed(result);
}
