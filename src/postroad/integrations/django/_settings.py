"""Finding the app that a project's settings name."""

from pkgutil import resolve_name

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from postroad.app import App
from postroad.core.errors import ConfigError
from postroad.worker.loading import load_registry


def project_app() -> App:
    target = getattr(settings, "POSTROAD_APP", None)
    if not isinstance(target, str) or ":" not in target:
        raise ImproperlyConfigured(
            f"The setting POSTROAD_APP is {target!r}, but must name your App as MODULE:APP, as in"
            ' POSTROAD_APP = "mysite.bus:app".'
        )
    try:
        load_registry(target)  # For its errors, which say what to write instead.
    except ConfigError as error:
        raise ImproperlyConfigured(f"POSTROAD_APP = {target!r} cannot be used. {error}") from error
    app: App = resolve_name(target)
    return app
