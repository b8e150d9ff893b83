"""NumPy's scalars travel as the numbers that they are equal to."""

import pytest

from postroad.core.codec import to_json_value
from postroad.core.envelope import to_key
from tests.support.payloads import deliver

numpy = pytest.importorskip("numpy")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, numpy.float64(0.1)),
        (float, numpy.float32(0.5)),
        (int, numpy.int64(7)),
        (bool, numpy.True_),
        (str, numpy.str_("a")),
        (bytes, numpy.bytes_(b"a")),
        (numpy.float64, numpy.float64(0.1)),
        (numpy.float32, numpy.float32(0.1)),
        (numpy.uint64, numpy.uint64(2**64 - 1)),
    ],
    ids=repr,
)
def test_a_scalar_arrives_as_the_annotated_class(annotation, value):
    arrived = deliver(annotation, value)
    assert (arrived, type(arrived)) == (value, annotation)


def test_an_array_is_refused():
    with pytest.raises(TypeError, match="JSON cannot hold a ndarray"):
        deliver(list[float], numpy.zeros(2))


def test_a_scalar_gives_the_same_key_as_a_plain_number():
    assert {to_key("id", to_json_value(n)) for n in (numpy.int64(12), numpy.float64(12))} == {"12"}
