"""/v1/models. OpenAI and Anthropic share the path, so a reply has the fields of both."""

from datetime import UTC, datetime

from runtime.responder import Responder
from runtime.text.messages import Json


def describe_model(responder: Responder, created: int) -> Json:
    return {
        "id": responder.name,
        "object": "model",
        "created": created,
        "owned_by": "hybrid-runtime",
        "type": "model",
        "display_name": responder.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": responder.engine.backend.context,
    }


def list_models(responder: Responder, created: int) -> Json:
    return {
        "object": "list",
        "data": [describe_model(responder, created)],
        "has_more": False,
        "first_id": responder.name,
        "last_id": responder.name,
    }
