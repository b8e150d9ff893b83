from postroad.telemetry.heartbeats import BOUNDS, Histogram


def test_a_duration_is_counted_in_the_first_bucket_that_reaches_it():
    histogram = Histogram()
    histogram.observe([9_000, 0.001, 0, 0.0011, 0.0005, 7_200, 0.0009, 8_000])
    histogram.observe([])
    histogram.observe([0.002])
    assert histogram.buckets == {0: 2, 1: 2, 2: 2, len(BOUNDS) - 1: 1, len(BOUNDS): 2}
    assert round(histogram.total, 4) == 24_200.0055
