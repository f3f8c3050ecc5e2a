import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from devsafe.sanitizer.rules._regions import overlap, span


@st.composite
def regions(draw):
    dimensions = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=3))
    shape, strides = tuple(size for size, _ in dimensions), tuple(stride for _, stride in dimensions)
    return draw(st.integers(0, 20)), shape, strides, draw(st.sampled_from([1, 2, 4]))


def bytes_of(region):
    offset, shape, strides, itemsize = region
    indices = itertools.product(*map(range, shape))
    elements = {
        offset + sum(i * stride for i, stride in zip(index, strides, strict=True)) for index in indices
    }
    return {element * itemsize + byte for element in elements for byte in range(itemsize)}


@settings(max_examples=600)
@given(regions(), regions())
def test_overlap_agrees_with_listing_every_byte(first, second):
    assert overlap(first, second) == bool(bytes_of(first) & bytes_of(second))


@settings(max_examples=200)
@given(regions().filter(bytes_of))
def test_a_span_is_exactly_the_regions_bytes(region):
    covered = bytes_of(region)
    if found := span(region):
        assert covered == set(range(found[0], sum(found)))
    else:
        assert len(covered) <= max(covered) - min(covered)


def test_columns_of_a_tall_buffer_are_apart():
    column = [(offset, (10_000,), (2,), 4) for offset in (0, 1)]
    assert not overlap(column[0], column[1])
    assert overlap(column[1], (19_998, (2,), (1,), 4))
