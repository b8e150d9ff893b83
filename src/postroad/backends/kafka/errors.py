"""Translating librdkafka's errors into Postroad's."""

from confluent_kafka import KafkaError

from postroad.backends.kafka.layout import TopicSpec
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import ConfigError, InvalidPayload, PostroadError, Unavailable

_LOGIN = "Check the user, the password and sasl.mechanism in the URL."
_IAM_LOGIN = "Check the port, and that the IAM policy allows kafka-cluster:Connect."
_PERMISSION = "Give the user the permissions that docs/kafka.md lists."
_QUERY = "Check the URL's query against librdkafka's configuration properties."
_REMEDIES = {
    KafkaError._AUTHENTICATION: _LOGIN,
    KafkaError.SASL_AUTHENTICATION_FAILED: _LOGIN,
    KafkaError.UNSUPPORTED_SASL_MECHANISM: _LOGIN,
    KafkaError._SSL: "Check security.protocol and ssl.ca.location in the URL.",
    KafkaError._INVALID_ARG: _QUERY,
    KafkaError.TOPIC_AUTHORIZATION_FAILED: _PERMISSION,
    KafkaError.GROUP_AUTHORIZATION_FAILED: _PERMISSION,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: _PERMISSION,
    KafkaError.INVALID_SESSION_TIMEOUT: "Set session.timeout.ms in the URL to what brokers allow.",
    KafkaError.INVALID_COMMIT_OFFSET_SIZE: "Set offset.metadata.max.bytes to at least 4096.",
    KafkaError.OFFSET_METADATA_TOO_LARGE: "Set offset.metadata.max.bytes to at least 4096.",
    KafkaError.INVALID_REPLICATION_FACTOR: "Lower topic.replication.factor in the URL.",
    KafkaError.TOPIC_EXCEPTION: "To Kafka, '.' and '_' in a name are the same. Rename one of them.",
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: "Stop the other clients that use this consumer group.",
    KafkaError.INVALID_RECORD: "If the topic is compacted, set its cleanup.policy to delete.",
}
_TOO_LARGE = {KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE}

MISSING = {
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
}
NOT_ALLOWED = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_DELETION_DISABLED,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
}
"""The cluster's ways to refuse an administrative request. Postroad can work without those."""
NOT_CREATED = NOT_ALLOWED | {KafkaError.INVALID_CONFIG, KafkaError.INVALID_PARTITIONS}


def explain(settings: KafkaSettings, error: KafkaError, subject: str = "") -> PostroadError:
    """The error to raise, with a remedy if one is known. `subject` names the topic or group."""
    about = f" ({subject})" if subject else ""
    text = settings.scrub(f"{settings.url}{about}: {error.str().rstrip('.')}.")
    if error.code() in _TOO_LARGE:
        return InvalidPayload(
            f"{text} Set POSTROAD_BLOBS for large payloads, or raise the topic's max.message.bytes"
            " and the URL's message.max.bytes."
        )
    if remedy := _REMEDIES.get(error.code()):
        remedy = _IAM_LOGIN if remedy is _LOGIN and settings.uses_iam else remedy
        return ConfigError(f"{text} {remedy}")
    return Unavailable(text)


def explain_not_created(
    settings: KafkaSettings, error: KafkaError, topic: TopicSpec
) -> ConfigError:
    """The error for a topic that the cluster refuses to create. It quotes the cluster's reason."""
    if error.code() in (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_PARTITIONS):
        remedy = "Meet that rule with `partitions=` or the URL's topic options, or have"
    elif _REMEDIES.get(error.code()) == _PERMISSION:
        remedy = "Give the user Create on it, or have"
    else:
        remedy = "Have"
    config = " and ".join(f"{name}={value}" for name, value in topic.config.items())
    return ConfigError(
        settings.scrub(
            f"{settings.url} refuses to create the topic {topic.name}: {error.str().rstrip('.')}."
            f" {remedy} it created with --partitions {topic.partitions}, {config}."
        )
    )


def is_transient(error: KafkaError) -> bool:
    """Whether a retry may succeed, as after an election or when the client changes connections."""
    return error.code() not in {*_REMEDIES, *_TOO_LARGE, *MISSING, *NOT_ALLOWED}
