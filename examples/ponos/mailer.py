"""Takes over the task of mailer.js. The same two names give the same queue."""

from shop import ReceiptSent

from postroad import App

app = App("mailer")


@app.task("receipt.send")
def send_receipt(order_id: int) -> None:
    app.publish(ReceiptSent(order_id, by="Postroad"))
