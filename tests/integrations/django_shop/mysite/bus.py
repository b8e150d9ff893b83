import os

from django.conf import settings

from postroad import App

database = f"sqlite:///{settings.DATABASES['default']['NAME']}"
app = App("shop", broker=os.environ.get("POSTROAD_BROKER", database), store=database)
