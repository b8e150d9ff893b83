"""Translating errors from AWS and botocore into Postroad's own."""

import re

from postroad.core.errors import ConfigError, Unavailable
from postroad.core.text import one_line


class TransientError(Unavailable):
    """An error such as throttling, after which the same request may succeed at once."""


class ResourceMissing(Unavailable):
    """The queue or topic does not exist."""


class RequestRefused(ConfigError):
    """AWS rejected the request, and a retry will not help. `code` is AWS's error code."""

    def __init__(self, text: str, code: str) -> None:
        super().__init__(text)
        self.code = code


_MISSING = {"NonExistentQueue", "QueueDoesNotExist", "NotFound", "ResourceNotFound"}
_TRANSIENT = re.compile("Throttl|Internal|ServiceUnavailable|RequestTimeout|ConcurrentAccess")
_UNAVAILABLE = {"QueueDeletedRecently", "PurgeQueueInProgress", "OverLimit", "ExpiredToken"}
_DENIED = re.compile("AccessDenied|AuthorizationError")
_BAD_CREDENTIALS = re.compile("ClientToken|UnrecognizedClient|Signature|InvalidSecurity")
_BAD_RECEIPT = {"ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue"}


def from_error_code(request: str, code: str, message: str, *, is_sender_fault: bool) -> Exception:
    """Translate the error that AWS returned for a request, or for one entry of a batch."""
    code = code.rpartition(".")[2]
    # AWS's message is left out, because it can quote the request with its session token.
    if _BAD_CREDENTIALS.search(code):
        return RequestRefused(
            f"{request} failed with {code}. Check the credentials and the clock.", code
        )
    text = f"{request} failed with {code}: {one_line(message).rstrip('.')}."
    if code in _MISSING:
        return ResourceMissing(text)
    if code.removesuffix("Exception") in _UNAVAILABLE:
        return Unavailable(text)
    if _TRANSIENT.search(code) or not is_sender_fault:
        return TransientError(text)
    if _DENIED.search(code):
        return RequestRefused(f"{text} Allow it in the caller's IAM policy.", code)
    return RequestRefused(text, code)


def from_exception(request: str, error: Exception) -> Exception:
    """Translate an exception from botocore. Any other exception is returned as it is."""
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    if isinstance(error, boto.ClientError):
        details = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
        code, message = details.get("Code") or str(status), details.get("Message") or ""
        return from_error_code(
            request, code, message, is_sender_fault=status < 500 and status != 429
        )
    # The text of the following errors is left out. It contains the URL of the endpoint or the
    # proxy, which can contain a password.
    if isinstance(error, boto.ConnectionClosedError):
        return TransientError(f"{request} failed: the connection was closed.")
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError):
        return Unavailable(f"{request} got no answer: {type(error).__name__}.")
    if isinstance(error, boto.IncompleteReadError | ResponseParserError):
        return TransientError(f"{request} failed: the answer was cut short or garbled.")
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
    """Whether a delete or a visibility change failed because the message is no longer ours."""
    return isinstance(error, RequestRefused) and error.code in _BAD_RECEIPT
