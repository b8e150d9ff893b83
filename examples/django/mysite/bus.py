from django.conf import settings

from postroad import App

app = App("pipeline", broker=settings.DATABASE_URL, store=settings.DATABASE_URL)
