"""Compares what was ordered with what the handlers did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from postroad.core.envelope import StoredLetter
from postroad.core.text import counted
from postroad.demo.fakes import Effect, has_courier
from postroad.demo.shop import AddressChanged, OrderCreated


@dataclass
class CheckResult:
    """One row of the table that the demo ends with."""

    name: str
    passed: bool
    result: str


def check_effects(orders: Sequence[OrderCreated], effects: Sequence[Effect]) -> list[CheckResult]:
    def check(
        name: str, kind: str, expected: set[tuple[int, object]], remark: str = ""
    ) -> CheckResult:
        done = [(effect.order_id, effect.detail) for effect in effects if effect.kind == kind]
        result = f"{len(expected.intersection(done)):,} of {len(expected):,}{remark}"
        if unexpected := {order_id for order_id, _ in done} - {
            order_id for order_id, _ in expected
        }:
            result += f", and {len(unexpected)} never ordered"
        if repeats := len(done) - len(set(done)):
            result += f", {repeats} repeated"
        return CheckResult(name, expected <= set(done) and not unexpected, result)

    bounces = counted(sum(effect.kind == "bounce" for effect in effects), "failed attempt")
    amounts: set[tuple[int, object]] = {(order.order_id, order.amount) for order in orders}
    return [
        check("Parcels labelled", "label", {(order.order_id, order.address) for order in orders}),
        check("Emails sent", "mail", {(o.order_id, None) for o in orders}, f", after {bounces}"),
        check("Sales counted", "sale", amounts),
    ]


def check_charges(
    orders: Sequence[tuple[int, int]], charges: Sequence[tuple[int, int]]
) -> CheckResult:
    twice = len(charges) - len(set(charges))
    result = f"{len(charges):,} rows for {len(orders):,} orders, {twice} twice"
    return CheckResult("Cards charged once", sorted(charges) == sorted(orders), result)


def check_checkouts(
    outcomes: Mapping[int, str | None], refunds: Sequence[tuple[int, int]]
) -> CheckResult:
    """`outcomes` has what each express order's workflow returned, or None if it is not done."""
    wanted = {n: "booked" if has_courier(n) else "refunded" for n in outcomes}
    to_refund = sorted(n for n in outcomes if not has_courier(n))
    passed = outcomes == wanted and sorted(n for n, _ in refunds) == to_refund
    ended = sum(outcome is not None for outcome in outcomes.values())
    result = (
        f"{ended} of {len(outcomes)}, {len(refunds)} refunds for {len(to_refund)} with no courier"
    )
    return CheckResult("Workflows ended", passed, result)


def check_address_order(
    order: OrderCreated, moves: Sequence[AddressChanged], effects: Sequence[Effect]
) -> CheckResult:
    wanted = [order.address, *(move.address for move in moves)]
    labels = [d.detail for d in effects if d.kind == "label" and d.order_id == order.order_id]
    # A killed worker may repeat labels. But each address must first appear in its turn, and the
    # final label must have the final address.
    firsts = list(dict.fromkeys(labels))
    passed = firsts == wanted and labels[-1] == wanted[-1]
    return CheckResult("Addresses in order", passed, " > ".join(map(str, firsts)))


def check_dead_letters(
    letters: Sequence[StoredLetter], bad_id: str, subscriptions: int
) -> CheckResult:
    bad = [letter for letter in letters if letter.envelope.id == bad_id]
    result = (
        f"by {len(bad)} of {subscriptions} subscriptions, with {len(letters) - len(bad)} others"
    )
    return CheckResult("Bad order parked", len(bad) == len(letters) == subscriptions, result)
