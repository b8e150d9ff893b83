"""AWS's errors as the ports want them."""

import re

from postroad.core.errors import ConfigError, Unavailable
from postroad.core.text import one_line


class Busy(Unavailable):
    """A passing fault, after which the same request may work at once."""


class Gone(Unavailable):
    """The queue or topic does not exist."""


class Refused(ConfigError):
    def __init__(self, text: str, code: str) -> None:
        super().__init__(text)
        self.code = code


_GONE = {"NonExistentQueue", "QueueDoesNotExist", "NotFound", "ResourceNotFound"}
_BUSY = re.compile("Throttl|Internal|ServiceUnavailable|RequestTimeout|ConcurrentAccess")
_LATER = {"QueueDeletedRecently", "PurgeQueueInProgress", "OverLimit", "ExpiredToken"}
_DENIED = re.compile("AccessDenied|AuthorizationError")
_UNKNOWN_CALLER = re.compile("ClientToken|UnrecognizedClient|Signature|InvalidSecurity")
_BAD_RECEIPT = {"ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue"}


def from_answer(request: str, code: str, message: str, *, our_fault: bool) -> Exception:
    """For a request, or an entry of a batch, that AWS answered with an error."""
    code = code.rpartition(".")[2]
    if _UNKNOWN_CALLER.search(code):  # The message can quote the request, session token and all.
        return Refused(f"{request} failed with {code}. Check the credentials and the clock.", code)
    text = f"{request} failed with {code}: {one_line(message).rstrip('.')}."
    if code in _GONE:
        return Gone(text)
    if code.removesuffix("Exception") in _LATER:
        return Unavailable(text)
    if _BUSY.search(code) or not our_fault:
        return Busy(text)
    if _DENIED.search(code):
        return Refused(f"{text} Allow it in the caller's IAM policy.", code)
    return Refused(text, code)


def from_exception(request: str, error: Exception) -> Exception:
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    if isinstance(error, boto.ClientError):
        details = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
        code, message = details.get("Code") or str(status), details.get("Message") or ""
        return from_answer(request, code, message, our_fault=status < 500 and status != 429)
    # The texts of these hold the endpoint's or the proxy's URL, which can hold a password.
    if isinstance(error, boto.ConnectionClosedError):
        return Busy(f"{request} failed: the connection was closed.")
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError):
        return Unavailable(f"{request} got no answer: {type(error).__name__}.")
    if isinstance(error, boto.IncompleteReadError | ResponseParserError):
        return Busy(f"{request} failed: the answer was cut short or garbled.")
    if isinstance(error, boto.CredentialRetrievalError):
        return Unavailable(f"{request} failed: the credentials could not be fetched.")
    if isinstance(error, boto.NoRegionError):
        return ConfigError(
            f"{request} needs a region. Set AWS_DEFAULT_REGION, or write sqs://eu-west-1."
        )
    if isinstance(error, boto.NoCredentialsError):
        return ConfigError(
            f"{request} found no AWS credentials. Give the process a role, or set AWS_PROFILE, or"
            " AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if isinstance(error, boto.BotoCoreError):
        return ConfigError(f"{request} failed: {error}. Check the AWS configuration.")
    return error


def is_bad_receipt(error: Exception | None) -> bool:
    """Whether a delete or a change of visibility failed as the message is no longer ours."""
    return isinstance(error, Refused) and error.code in _BAD_RECEIPT
