"""What mypy knows about results and batches."""

import re
import subprocess
import sys

PROGRAM = """\
from dataclasses import dataclass
from typing import assert_type
from postroad import App, Receipt, Status, aresults, event, results, wait_for

app = App("shop")

@event("order.approved")
@dataclass
class Approved:
    by: str

@app.task(keep_result=True)
def count(text: str) -> int: return 1

@app.task("order.name", keep_result="1d")
async def name(n: int, *, upper: bool = False) -> str: return ""

@app.workflow
def flow(n: int) -> list[str]:
    assert_type(wait_for(Approved, timeout="7d"), Approved)
    return results([name.enqueue(each) for each in range(n)])

@app.workflow("order.named", attempts=3)
def named() -> None: ...

@app.on(Approved, batch_size=500, batch_wait="1s")
def record(approvals: list[Approved]) -> int: return 1

def one(approval: Approved) -> None: ...
def others(texts: list[str]) -> None: ...

async def main(bare: Receipt) -> None:
    assert_type(count.enqueue("a"), Receipt[int])
    assert_type(count.enqueue("a").result(), int)
    assert_type(name.enqueue(1).result(timeout=1), str)
    assert_type(name.using(delay=1).enqueue(1, upper=True).result(), str)
    assert_type(await (await name.aenqueue(1)).aresult(), str)
    assert_type(await (await count.aenqueue("a")).aresult(), int)
    assert_type(results([count.enqueue("a")]), list[int])
    assert_type(await aresults(name.enqueue(n) for n in (1, 2)), list[str])
    assert_type(name.receipt("id").status(), Status[str])
    assert_type(count.receipt("id").cancel().result, int | None)
    assert_type(flow.enqueue(1).result(), list[str])
    assert_type(named.enqueue(), Receipt[None])
    assert_type(record([Approved("ann")]), int)
    app.on(Approved, batch_size=2)(one)  # wrong
    app.on(Approved, batch_size=2)(others)  # wrong
    count.enqueue(1)  # wrong
    count.enqueue()  # wrong
    name.enqueue("1")  # wrong
    name.enqueue(1, lower=True)  # wrong
    await name.aenqueue("1")  # wrong
    flow.enqueue("1")  # wrong
    name.enqueue(1).result() + 1  # wrong
    count.enqueue("a").status().state == "finished"  # wrong
    app.workflow(rate="1/s")  # wrong
"""


def test_mypy_knows_each_result_and_still_rejects_wrong_arguments(tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "shop.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = set(map(int, re.findall(r"^shop.py:(\d+): error", output, re.MULTILINE)))
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert errors == {n for n, line in lines if line.endswith("# wrong")}, output
