"""What comes out of a cache is what went in, and is the caller's own."""

import collections
import io
import pickle

import numpy
import pytest
from PIL import Image, ImageOps

import tstage

pytestmark = [pytest.mark.usefixtures("served"), pytest.mark.filterwarnings("error")]

Pair = collections.namedtuple("Pair", "left right")
TABLE = numpy.arange(200_000.0).reshape(500, 400)


class Scan(Image.Image):
    pass


class OwnState(Image.Image):
    def __getstate__(self):
        return "mine"

    def __setstate__(self, state):
        self.restored = state


def from_cache(value):
    data = tstage.CachedDataset([value])
    assert data[0] is value
    hit = data[0]
    assert data.cache_info().hits == 1
    return hit


@pytest.mark.parametrize(
    "value",
    [None, 0, "", b"x" * 100_000, Pair([1.5, {"a": {2}}], "é"), numpy.float32(2), range(3)],
    ids=lambda value: type(value).__name__,
)
def test_any_picklable_value(value):
    hit = from_cache(value)
    assert hit == value and type(hit) is type(value)


ARRAYS = {
    "large": TABLE,
    "column": TABLE[:, 3],
    "fortran": TABLE.T,
    "no dimensions": numpy.array(3 + 1j),
    "empty": numpy.zeros((0, 3), "int16"),
    "long long": numpy.arange(3, dtype="q"),
    "long double": numpy.ones(3, "g"),
    "big endian": numpy.arange(3, dtype=">i4"),
    "dates": numpy.arange(3).astype("datetime64[s]"),
    "text": numpy.array(["a", "bc"]),
    "records": numpy.ones(2, [("x", "i1"), ("y", "f8")]),
    "objects": numpy.array([{1: 2}, None]),
    "masked": numpy.ma.array([1, 2], mask=[0, 1]),
    "read-only": numpy.frombuffer(b"abc", "uint8"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_keeps_its_type_and_can_be_written_to(name):
    array = ARRAYS[name]
    _, hit = from_cache((numpy.ones(1, "uint8"), array))
    assert (type(hit), hit.shape, hit.tolist()) == (type(array), array.shape, array.tolist())
    assert hit.dtype.char == array.dtype.char
    assert hit.dtype == pickle.loads(pickle.dumps(array)).dtype
    assert hit.flags.writeable and hit.flags.aligned
    assert hit.flags.f_contiguous >= array.flags.f_contiguous


def test_an_in_place_transform_never_changes_the_cache():
    def spoil(sample):
        seen = sample["array"].sum(), sample["image"].getpixel((0, 0)), list(sample["list"])
        sample["array"] += 1
        sample["image"].load()[0, 0] = 9
        sample["list"].append(1)
        return seen

    sample = {"array": numpy.zeros(100_000), "image": Image.new("L", (300, 300)), "list": []}
    data = tstage.CachedDataset([sample], transform=spoil)
    assert [data[0] for _ in range(3)] == [(0, 0, [])] * 3


def test_a_small_sample_takes_under_1000_bytes_for_784():
    data = tstage.CachedDataset([(numpy.zeros((28, 28), "uint8"), 9)] * 1000)
    assert data.cache_fill(workers=0, progress=False).nbytes < 1000 * 1000


def noise(mode, size=(37, 23)):
    length = len(Image.new(mode, size).tobytes())
    pixels = numpy.random.default_rng(0).integers(120, size=length, dtype="uint8")
    return Image.frombytes(mode, size, pixels.tobytes())


def assert_same_image(ours, theirs):
    assert (type(ours), ours.mode, ours.size) == (type(theirs), theirs.mode, theirs.size)
    assert (ours.info, ours.format) == (theirs.info, theirs.format)
    assert ours.tobytes() == theirs.tobytes()
    assert ours.getpalette(None) == theirs.getpalette(None)


@pytest.mark.parametrize("mode", sorted({*Image.MODES} - {"P", "PA"}))
def test_an_image_of_any_mode(mode):
    assert_same_image(from_cache(noise(mode)), noise(mode))


@pytest.mark.parametrize("colours", ["RGB", "RGBA"])
@pytest.mark.parametrize("mode", ["P", "PA"])
def test_an_image_keeps_its_palette(mode, colours):
    image = noise(mode)
    image.putpalette(numpy.random.default_rng(1).bytes(120 * len(colours)), colours)
    hit = from_cache(image)
    assert_same_image(hit, image)
    assert hit.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP"])
def test_an_image_that_was_opened_and_not_yet_decoded(format):
    file = io.BytesIO()
    noise("RGB").save(file, format)
    hit, expected = from_cache(Image.open(file)), Image.open(io.BytesIO(file.getvalue()))
    expected.load()
    assert_same_image(hit, expected)
    assert hit.convert("RGB").resize((5, 5)) == expected.convert("RGB").resize((5, 5))


def test_an_image_keeps_its_orientation():
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    noise("RGB").save(file, "JPEG", exif=exif)
    assert ImageOps.exif_transpose(from_cache(Image.open(file))).size == (23, 37)


def test_an_image_keeps_its_class_and_its_own_way_of_pickling():
    image = noise("RGB")
    image.__class__ = Scan
    assert_same_image(from_cache(image), image)
    assert from_cache(OwnState()).restored == "mine"


def test_an_image_that_is_empty_or_has_an_array_in_its_info():
    assert from_cache(Image.new("RGB", (0, 4))).size == (0, 4)
    image = noise("L")
    image.info["depth"] = numpy.arange(3)
    hit = from_cache(image)
    assert hit.tobytes() == image.tobytes() and hit.info["depth"].tolist() == [0, 1, 2]
