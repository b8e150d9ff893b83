import asyncio
from dataclasses import dataclass

from postroad import event, wait_for
from tests.support.waiting import auntil


@event("refund.approved")
@dataclass
class Approved:
    by: str


def test_signals_to_a_duplicate_reach_the_workflow_that_does_the_work(app):
    @app.workflow(once="order")
    def refund(order: int) -> list[str]:
        return [wait_for(Approved).by, wait_for(Approved).by]

    def is_suspended_or_skipped(receipt):
        status = receipt.status()
        return status.state == "waiting" and status.started_at is not None

    async def scenario():
        first = refund.enqueue(7)
        async with app.running():
            await auntil(lambda: is_suspended_or_skipped(first))
        duplicate = refund.enqueue(7)
        duplicate.signal(Approved("before it was skipped"))
        async with app.running():
            await auntil(lambda: is_suspended_or_skipped(duplicate))
            await duplicate.asignal(Approved("after it was skipped"))
            return await first.aresult(60), await duplicate.aresult(60)

    first, duplicate = asyncio.run(scenario())
    assert sorted(first) == ["after it was skipped", "before it was skipped"]
    assert duplicate == first
