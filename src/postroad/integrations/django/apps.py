"""What Django runs at start-up, in every process."""

from functools import partial

import django
from django.apps import AppConfig
from django.core.signals import request_finished, request_started
from django.utils.module_loading import autodiscover_modules

from postroad.integrations.django._database import (
    connection_limit,
    join_atomic,
    manage_connections,
    note_request,
)
from postroad.integrations.django._guard import SendGuard
from postroad.integrations.django._settings import project_app

__all__: list[str] = []


class _Config(AppConfig):  # type: ignore[misc]
    name = "postroad.integrations.django"
    label = "postroad"

    def ready(self) -> None:
        registry = project_app()._registry
        registry.guard_sends(SendGuard(registry))
        registry.join_transactions(partial(join_atomic, registry))
        registry.connection_limit = connection_limit
        request_started.connect(note_request)
        request_finished.connect(note_request)
        registry.middleware.insert(0, partial(manage_connections, registry))
        # Senders need this too, because a process declares its app's subscriptions as it publishes.
        autodiscover_modules("tasks")
        if django.VERSION >= (6,):
            from postroad.integrations.django.backend import _declare_queues

            _declare_queues()
