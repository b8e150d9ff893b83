"""A customer's endpoint, for trying the service out."""

from itertools import cycle

from fastapi import APIRouter, Response

router = APIRouter()
is_busy = cycle([False, True, False])


@router.post("/receiver")
async def receive() -> Response:
    """Accept a webhook, but ask for one in three to be sent again later."""
    return Response(status_code=429, headers={"Retry-After": "2"}) if next(is_busy) else Response()
