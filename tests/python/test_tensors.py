"""Allocation, and views through the buffer protocol."""

import gc
import hashlib
import io
import weakref

import numpy
import pytest
from support.tables import NUMPY_DTYPES, address, bytes_in_use, filled, plain

import tstage

OTHER_DTYPES = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_numpy_dtype_is_viewed_and_copied_in_as_itself(client, dtype):
    expected = numpy.arange(6).reshape(2, 3).astype(dtype)
    queue = client.queue("q", [dtype])
    for spelling in (dtype, numpy.dtype(dtype), numpy.dtype(dtype).type):
        x = filled(client, expected, (2, 3), spelling)
        assert (x.shape, x.dtype, x.nbytes) == ((2, 3), dtype, expected.nbytes)
        assert numpy.asarray(x).dtype.type is expected.dtype.type
    queue.put([expected])
    numpy.testing.assert_array_equal(numpy.asarray(queue.get()[0]), expected, strict=True)


@pytest.mark.parametrize("dtype", OTHER_DTYPES)
def test_a_dtype_that_numpy_lacks_is_a_clear_error_and_readable_as_bits(client, dtype):
    x = client.empty((2, 3), dtype)
    for view in (numpy.asarray, numpy.array, memoryview):
        with pytest.raises(BufferError, match=f"{dtype}.*from_dlpack"):
            view(x)
    bits = f"uint{8 * OTHER_DTYPES[dtype]}"
    numpy.ndarray(x.shape, bits, buffer=x)[...] = 5
    assert numpy.ndarray(x.shape, bits, buffer=x.to("host")).tolist() == [[5] * 3] * 2


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ((), ()),
        (5, (5,)),
        (numpy.int32(5), (5,)),
        ([2, numpy.int64(3)], (2, 3)),
        (numpy.array([2, 3]), (2, 3)),
        ((3, 0, 2), (3, 0, 2)),
        ((2,) * 8, (2,) * 8),
    ],
)
def test_a_new_tensor_is_writable_row_major_and_aligned(client, given, shape):
    x = client.empty(given, "float32")
    view = numpy.asarray(x)
    assert (x.shape, view.shape, x.device, x.readonly) == (shape, shape, "host", False)
    assert view.flags.writeable and view.flags.c_contiguous
    assert address(x) % 256 == 0


@pytest.mark.parametrize(
    "shape", [-1, (2, -1), (None,), None, 1.5, "3", (2,) * 9, 2**64, (2**40, 2**40), (2**62,)]
)
def test_an_impossible_shape_is_refused(client, shape):
    with pytest.raises(tstage.InvalidArgument):
        client.empty(shape, "float64")
    assert bytes_in_use(client) == 0


@pytest.mark.parametrize(
    "dtype",
    ["f4", "", "int8\0", None, 4, ["int8"], object, numpy.floating, numpy.str_, numpy.dtype(">f4")],
    ids=repr,
)
def test_an_unknown_dtype_is_refused(client, dtype):
    client.empty(1, numpy.dtype("float32"))
    with pytest.raises(tstage.InvalidArgument):
        client.empty(1, dtype)


def test_python_types_name_the_dtypes_that_they_do_in_numpy(client):
    for kind in (bool, int, float, complex):
        assert client.empty(1, kind).dtype == numpy.dtype(kind).name


def test_lack_of_memory_is_an_error_with_numbers_and_passes():
    with tstage.Broker(max_memory="64M") as broker, broker.connect() as client:
        queue = client.queue("q", ["uint8"])
        with pytest.raises(tstage.ResourceExhausted, match=r"134217728|128(\.0)? MiB"):
            client.empty(128 << 20, "uint8")
        with pytest.raises(tstage.ResourceExhausted):
            queue.put([numpy.broadcast_to(numpy.uint8(0), 128 << 20)])
        assert (queue.size(), bytes_in_use(client)) == (0, 0)
        assert plain([filled(client, 1)]) == [[1] * 4]


def test_a_view_keeps_the_memory_until_the_last_one_goes(client):
    x = filled(client, 7)
    view = numpy.asarray(x)[1:]
    del x
    others = [filled(client, 0) for _ in range(100)]
    assert view.tolist() == [7] * 3
    del others
    assert bytes_in_use(client) == 32
    del view
    assert bytes_in_use(client) == 0


VIEWS = {
    "asarray": numpy.asarray,
    "from_dlpack": numpy.from_dlpack,
    "frombuffer": lambda x: numpy.frombuffer(x, "int64"),
    "memoryview": memoryview,
    "ndarray": lambda x: numpy.ndarray(x.shape, x.dtype, buffer=x),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_that_outlives_a_put_stops_reuse_but_is_no_holder(client, kind):
    queue = client.queue("q", ["int64"])
    x = filled(client, 7)
    view = VIEWS[kind](x)
    queue.put([x])
    del x
    assert not queue.get()[0].readonly
    others = [filled(client, 0) for _ in range(100)]
    assert view.tolist() == [7] * 4
    del others, view
    assert bytes_in_use(client) == 0


def test_a_spent_tensor_holds_no_memory_once_its_views_are_gone(client):
    queue = client.queue("q", ["int64"])
    x = filled(client, 7)
    view = numpy.asarray(x)
    queue.put([x])
    queue.get()
    del view
    assert x.spent
    assert bytes_in_use(client) == 0


def test_views_outlive_the_table_the_client_and_the_broker():
    with tstage.Broker() as broker, broker.connect() as client:
        queue = client.queue("q", ["int64"])
        queue.put([filled(client, 7, 100_000)])
        queue.put([filled(client, 8, 100_000)])
        views = [numpy.asarray(queue.get()[0]), numpy.from_dlpack(queue.get()[0])]
        queue.destroy()
    del broker, client, queue
    gc.collect()
    assert [view.sum() for view in views] == [700_000, 800_000]


@pytest.mark.parametrize("use", [*VIEWS, "array", "to", "put", "bytes"])
def test_a_spent_tensor_refuses_every_use_and_keeps_its_description(client, use):
    queue = client.queue("q", ["int64"])
    x = filled(client, 7)
    queue.put([x])
    uses = {"array": numpy.array, "to": lambda x: x.to("host"), "put": lambda x: queue.put([x])}
    with pytest.raises(tstage.FailedPrecondition, match="moved by a put"):
        {**VIEWS, **uses, "bytes": bytes}[use](x)
    assert (x.shape, x.dtype, x.nbytes, x.device) == ((4,), "int64", 32, "host")
    assert queue.size() == 1


def test_a_read_only_tensor_gives_no_writable_view(client):
    queue = client.queue("q", ["int64"])
    queue.put([filled(client, 7)])
    (x,) = queue.peek(0)
    assert memoryview(x).readonly
    with pytest.raises(ValueError, match="read-only"):
        numpy.asarray(x)[0] = 1
    with pytest.raises(TypeError):
        io.BytesIO(bytes(32)).readinto(x)
    assert plain(queue.get()) == [[7] * 4]


def test_to_makes_a_writable_copy(client):
    queue = client.queue("q", ["int64"])
    queue.put([filled(client, 7)])
    copy = queue.peek(0)[0].to("host")
    numpy.asarray(copy)[0] = 1
    assert plain([copy, *queue.get()]) == [[1, 7, 7, 7], [7] * 4]


def test_files_and_hashes_take_a_tensor_as_bytes(client):
    x = client.empty((2, 4), "uint16")
    content = bytes(range(16))
    assert io.BytesIO(content).readinto(x) == 16
    assert bytes(x) == content
    assert hashlib.sha256(x).digest() == hashlib.sha256(content).digest()


def test_array_method_honours_dtype_and_copy(client):
    x = filled(client, 7)
    assert x.__array__().ctypes.data == address(x)
    assert x.__array__(copy=True).ctypes.data != address(x)
    assert x.__array__("float32").dtype == "float32"
    with pytest.raises(ValueError, match="copy"):
        x.__array__("float32", copy=False)


def test_write_packs_a_strided_source_at_an_offset_and_stays_in_bounds(client):
    x = filled(client, 0, 6, "int16")
    x._write(4, numpy.arange(1, 7, dtype="int16")[::2])
    with pytest.raises(tstage.InvalidArgument):
        x._write(10, numpy.ones(2, "int16"))
    assert plain([x]) == [[0, 0, 1, 3, 5, 0]]


def test_a_weak_reference_is_called_back_once_the_memory_is_free(client):
    x, seen = client.empty(1, "uint8"), []
    reference = weakref.ref(x, lambda _: seen.append(bytes_in_use(client)))
    assert reference() is x
    del x
    assert (reference(), seen) == (None, [0])
