import itertools
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from archspan.data.order import Blend, permuted


@given(st.integers(1, 300), st.text(max_size=5))
def test_a_permutation_has_each_index_once(size, key):
    assert sorted(permuted(index, size, key) for index in range(size)) == list(range(size))


def test_an_index_goes_to_each_place_equally_often():
    counts = Counter(permuted(0, 10, str(key)) for key in range(5000))
    assert sum((counts[place] - 500) ** 2 / 500 for place in range(10)) < 27.9  # chi-squared, 9 degrees, p = 0.001


def test_neighbours_are_not_sent_near_each_other():
    places = [permuted(index, 10**9, "key") for index in range(5000)]
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.05


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=12))
def test_a_blend_takes_each_source_in_order_and_near_its_share(weights):
    blend, taken = Blend([Fraction(weight) for weight in weights]), [0] * len(weights)
    for number in range(200):
        assert blend.counts(number) == taken
        assert all(abs(count - number * w / sum(weights)) < 2 for count, w in zip(taken, weights, strict=True))
        source, before = blend[number]
        assert before == taken[source]
        taken[source] += 1


@pytest.mark.parametrize("total", [1, 12345, 10**15 + 7])
def test_a_thousand_sources_stay_within_about_one_sample_of_their_shares(total):
    weights = [Fraction(str(random.Random(n).lognormvariate(0, 2))) for n in range(1000)]
    per_weight = total / sum(weights)
    counts = Blend(weights).counts(total)
    assert sum(counts) == total
    assert max(abs(count - weight * per_weight) for count, weight in zip(counts, weights, strict=True)) < 1.1


def test_equal_weights_take_turns():
    blend = Blend([Fraction(1)] * 2)
    assert all(blend[a][0] != blend[b][0] for a, b in itertools.pairwise(range(20)))
