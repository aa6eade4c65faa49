"""What the gateway says to workers and to clients, with no I/O.

A `Reply` is made of one `Leg` for each sequence. A leg names its next `Call`, is fed what comes
back, and returns what the client should get. A call may be dropped at any byte: the leg's next
call is then the retry, or the continuation.
"""

from pdserve.gateway.dialects.calls import Call, Via
from pdserve.gateway.dialects.failures import Broken, Refusal
from pdserve.gateway.dialects.leg import Leg
from pdserve.gateway.dialects.reply import ROUTES, Reply
from pdserve.gateway.dialects.requests import parse

__all__ = ["ROUTES", "Broken", "Call", "Leg", "Refusal", "Reply", "Via", "parse"]
