from django.core.exceptions import BadRequest
from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

from orders.models import Order
from orders.tasks import charge


@require_POST
def create_order(request):
    with transaction.atomic():
        order = Order.objects.create(cents=int(request.GET["cents"]))
        charge.enqueue(order.pk)  # Sent if and only if the order commits.
        if order.cents <= 0:
            raise BadRequest("An order must cost something.")
    return JsonResponse({"id": order.pk})


def show_order(request, pk):
    return JsonResponse(get_object_or_404(Order.objects.values("cents", "paid"), pk=pk))
