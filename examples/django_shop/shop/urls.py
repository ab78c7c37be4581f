from django.db import transaction
from django.forms import modelform_factory
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from .celery import once
from .models import Order
from .tasks import charge, mark_paid

OrderForm = modelform_factory(Order, fields=["email", "cents", "customer", "payment_method"])


@require_POST
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():  # the order and its charge exist together, or not at all
        order = form.save()
        once.enqueue(charge.s(order.id).set(link=mark_paid.s(order.id)))
    return JsonResponse({"order": order.id}, status=202)


urlpatterns = [path("orders", place_order)]
