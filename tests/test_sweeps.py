from itertools import product

from tests.sweeps import covering


def test_the_kept_cases_hold_every_value_and_are_no_more_than_the_longest_axis():
    cases = [set(case) for case in product("abcde", range(3), [None, "bf16"])]
    kept = [cases[index] for index in covering(cases)]
    assert set().union(*kept) == {*"abcde", *range(3), None, "bf16"}
    assert len(kept) == 5
