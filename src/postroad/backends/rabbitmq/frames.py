"""Reading a small delivery straight from the bytes of an AMQP connection.

pika makes an object of each frame and passes it through several layers, which takes longer than all
that a worker does with the message. Whatever this module does not recognise is left to pika.
"""

from struct import Struct
from typing import Any

from pika.spec import FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_METHOD, Basic, BasicProperties

# A frame is its kind, its channel, the size of its payload, the payload, and one closing byte.
_FRAME = Struct(">BHI")
_METHOD_FRAME = Struct(">BHII")
"""Also reads the method's number."""
_HEADER_FRAME = Struct(">BHI4xQ")
"""Also reads the size of the body."""
_FRAMING = _FRAME.size + 1


def read_delivery(data: bytes, start: int) -> tuple[int, int, Any, Any, bytes] | None:
    """Read the method, header and only body frame of a delivery, if all three are at `start`.

    Returns where they end, and the channel's number, the method, the properties and the body.
    """
    try:
        kind, channel, size, method = _METHOD_FRAME.unpack_from(data, start)
        if kind != FRAME_METHOD or method != Basic.Deliver.INDEX:
            return None
        header = start + size + _FRAMING
        kind, its_channel, size, body_size = _HEADER_FRAME.unpack_from(data, header)
        body = header + size + _FRAMING
        end = body + body_size + _FRAMING
        if (
            kind != FRAME_HEADER
            or its_channel != channel
            or _FRAME.unpack_from(data, body) != (FRAME_BODY, channel, body_size)
            or data[end - 1] != FRAME_END
        ):
            return None
        return (
            end,
            channel,
            Basic.Deliver().decode(data, start + _METHOD_FRAME.size),
            BasicProperties().decode(data[header + _HEADER_FRAME.size : body - 1]),
            data[body + _FRAME.size : end - 1],
        )
    except Exception:  # The data ends too soon, or has properties that pika must deal with.
        return None


def rest_of_frame(begun: bytes | bytearray, data: bytes, start: int) -> int:
    """How many bytes of `data`, from `start` on, complete the frame whose first part is `begun`.

    `begun` may be empty. If the frame's size has not arrived yet, the answer is all of them.
    """
    head = begun[: _FRAME.size] + data[start : start + _FRAME.size]
    if len(head) < _FRAME.size:
        return len(data) - start
    size: int = _FRAME.unpack_from(head)[2]
    return size + _FRAMING - len(begun)
