"""Comparing what was ordered with what the handlers really did."""

from collections.abc import Sequence
from dataclasses import dataclass

from postroad.core.envelope import DeadLetter
from postroad.core.text import counted
from postroad.demo.shop import AddressChanged, OrderCreated
from postroad.demo.world import Deed


@dataclass
class Check:
    name: str
    passed: bool
    result: str


def check_deeds(orders: Sequence[OrderCreated], deeds: Sequence[Deed]) -> list[Check]:
    def check(name: str, kind: str, due: set[tuple[int, object]], remark: str = "") -> Check:
        done = [(deed.order_id, deed.detail) for deed in deeds if deed.kind == kind]
        result = f"{len(due.intersection(done)):,} of {len(due):,}{remark}"
        if strays := {order_id for order_id, _ in done} - {order_id for order_id, _ in due}:
            result += f", and {len(strays)} never ordered"
        if repeats := len(done) - len(set(done)):
            result += f", {repeats} repeated"
        return Check(name, due <= set(done) and not strays, result)

    bounces = counted(sum(deed.kind == "bounce" for deed in deeds), "failed attempt")
    amounts: set[tuple[int, object]] = {(order.order_id, order.amount) for order in orders}
    return [
        check("Parcels labelled", "label", {(order.order_id, order.address) for order in orders}),
        check("Emails sent", "mail", {(o.order_id, None) for o in orders}, f", after {bounces}"),
        check("Sales counted", "sale", amounts),
    ]


def check_charges(orders: Sequence[tuple[int, int]], charges: Sequence[tuple[int, int]]) -> Check:
    twice = len(charges) - len(set(charges))
    result = f"{len(charges):,} rows for {len(orders):,} orders, {twice} twice"
    return Check("Cards charged once", sorted(charges) == sorted(orders), result)


def check_moves(
    order: OrderCreated, moves: Sequence[AddressChanged], deeds: Sequence[Deed]
) -> Check:
    wanted = [order.address, *(move.address for move in moves)]
    labels = [d.detail for d in deeds if d.kind == "label" and d.order_id == order.order_id]
    # A kill may repeat some, but none may come early, and the last word must be the last sent.
    firsts = list(dict.fromkeys(labels))
    passed = firsts == wanted and labels[-1] == wanted[-1]
    return Check("Addresses in order", passed, " > ".join(map(str, firsts)))


def check_dead(letters: Sequence[DeadLetter], bad_id: str, subscriptions: int) -> Check:
    bad = [letter for letter in letters if letter.envelope.id == bad_id]
    result = (
        f"by {len(bad)} of {subscriptions} subscriptions, with {len(letters) - len(bad)} others"
    )
    return Check("Bad order parked", len(bad) == len(letters) == subscriptions, result)
