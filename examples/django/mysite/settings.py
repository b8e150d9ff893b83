import os

from psycopg.conninfo import conninfo_to_dict

DEBUG = True
TIME_ZONE = "UTC"
SECRET_KEY = "only for this example"
ROOT_URLCONF = "mysite.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]

INSTALLED_APPS = ["postroad.integrations.django", "documents"]
POSTROAD_APP = "mysite.bus:app"

DATABASE_URL = os.environ.get("DATABASE_URL", "postgresql:///pipeline")
_parameters = conninfo_to_dict(DATABASE_URL)
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _parameters.pop("dbname"),
        "OPTIONS": _parameters,
    }
}
