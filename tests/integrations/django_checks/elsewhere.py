"""Tasks in a module that nothing discovers."""

from django.tasks import task
from django.utils import timezone
from orders.models import Order

seen = []


@task
def say(text):
    print(text)


@task
def note(*args, **kwargs):
    seen.append((args, kwargs))
    return "noted"


@task
def now():
    return timezone.now()


@task(queue_name="mail")
async def create(cents):
    await Order.objects.acreate(cents=cents)


@task(takes_context=True)
def fail(context):
    seen.append((context.attempt, context.task_result.id))
    raise KeyError("gone")
