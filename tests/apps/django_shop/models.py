from django.db import models


class Credit(models.Model):
    refund_id = models.IntegerField()
    cents = models.IntegerField()
