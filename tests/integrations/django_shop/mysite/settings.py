from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent
SECRET_KEY = "only for this example"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "mysite.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = ["postroad.integrations.django", "orders"]
POSTROAD_APP = "mysite.bus:app"

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "db.sqlite3",
        # Wait for other writers. By default a transaction that has read fails at once.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 60},
        # A file: in memory, handlers that run side by side would lock each other out.
        "TEST": {"NAME": BASE_DIR / "test.sqlite3"},
    }
}
