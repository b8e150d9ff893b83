from django.db import models


class Order(models.Model):
    cents = models.IntegerField()
    paid = models.IntegerField(default=0)
