import pytest

from postroad.admin.error_groups import ErrorGrouper, is_group_id, is_in_group


def spelled(n):
    return "".join(chr(ord("a") + int(digit)) for digit in str(n))


CASES = {
    "statuses": (
        ["HTTP 400"] * 20 + ["HTTP 404"] * 10 + ["HTTP 503"] * 30,
        {"HTTP 400": 20, "HTTP 404": 10, "HTTP 503": 30},
    ),
    "statuses with ids": (
        [f"Error: got {400 + n % 2 * 103} for /orders/{n}" for n in range(200)],
        {"Error: got 400 for /orders/#": 100, "Error: got 503 for /orders/#": 100},
    ),
    "exit codes": (["exit 1", "exit 137"], {"exit 1": 1, "exit 137": 1}),
    "classes": (["KeyError: x", "OSError: x"], {"KeyError: x": 1, "OSError: x": 1}),
    "causes": (["card declined", "card expired"], {"card declined": 1, "card expired": 1}),
    "addresses": (
        [f"no mailbox {spelled(n)}.{spelled(n * 7)}@example.com" for n in range(300)],
        {"no mailbox #": 300},
    ),
    "names": ([f"no user '{spelled(n)}'" for n in range(20)], {"no user '#'": 20}),
    "more ids than are remembered": (
        [f"order {n} is late" for n in range(6_000)] + ["order 7 is lost"],
        {"order # is late": 6_000, "order 7 is lost": 1},
    ),
    "empty and long": (["", "a " * 100, "a " * 100], {"": 1, "a " * 100: 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_causes_stay_apart_and_data_does_not(case):
    errors, expected = CASES[case]
    grouper = ErrorGrouper()
    for at, error in enumerate(errors):
        grouper.add(error, at)
    groups = grouper.groups()
    assert {group.pattern: group.count for group in groups} == expected
    for group in groups:  # An action on a group takes just the letters that it has counted.
        assert is_group_id(group.id)
        assert sum(is_in_group(error, group.id) for error in errors) == group.count
