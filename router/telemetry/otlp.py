"""Where OTLP goes, if anywhere."""

import os
from typing import Literal

from opentelemetry.sdk.resources import Resource

EXPORT_TIMEOUT_S = 2
PROVIDER = "kvhome"
"""The GenAI conventions ask who serves the model. To its clients, the gateway does."""
Signal = Literal["metrics", "traces"]


def is_wanted(endpoint: str | None, signal: Signal) -> bool:
    if os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower() == "none":
        return False
    variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    return bool(endpoint) or any(map(os.environ.get, variables))


def url(endpoint: str | None, signal: Signal) -> str | None:
    """None leaves it to the exporter, which reads the `OTEL_*` variables."""
    return f"{endpoint.strip().rstrip('/')}/v1/{signal}" if endpoint else None


def resource(replica: str) -> Resource:
    name = os.environ.get("OTEL_SERVICE_NAME", "kvhome")
    return Resource.create({"service.name": name, "service.instance.id": replica})
