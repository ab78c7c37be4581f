from django.db import models


class Order(models.Model):
    email = models.EmailField()
    cents = models.PositiveIntegerField()
    customer = models.CharField(max_length=255)  # Stripe's id of the saved card's owner
    payment_method = models.CharField(max_length=255)
    payment = models.CharField(max_length=255, blank=True)  # Stripe's id, once it is paid
