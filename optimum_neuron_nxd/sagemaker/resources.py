"""The three SageMaker resources of a deployment: finding them, waiting for the endpoint, and deleting them."""

import contextlib
import time
from typing import Any

from optimum_neuron_nxd.report import logger
from optimum_neuron_nxd.sagemaker import storage
from optimum_neuron_nxd.sagemaker.aws import Clients, attempting
from optimum_neuron_nxd.sagemaker.blueprint import SCALING_TAG, UPLOAD_TAG, scalable_target

POLL_SECONDS = 15.0
_REPORT_SECONDS = 60
# As boto3 spells each kind in the names of calls, and in their fields.
_KINDS = {"endpoint": "Endpoint", "endpoint_config": "EndpointConfig", "model": "Model"}
_CHANGING = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


def existing(aws: Clients, name: str) -> dict[str, dict[str, str]]:
    """The tags of each kind of resource that goes by `name`."""
    found = {}
    for kind, field in _KINDS.items():
        if description := _describe(aws, kind, name):
            with attempting(f"read the tags of the {kind} {name}"):
                pages = aws.sagemaker.get_paginator("list_tags").paginate(ResourceArn=description[f"{field}Arn"])
                found[kind] = {tag["Key"]: tag["Value"] for page in pages for tag in page["Tags"]}
    return found


def is_scaled(aws: Clients, name: str) -> bool:
    target = scalable_target(name)
    with attempting(f"look up the autoscaling of {name}"):
        reply = aws.scaling.describe_scalable_targets(ResourceIds=[target.pop("ResourceId")], **target)
    return bool(reply["ScalableTargets"])


def settled(aws: Clients, name: str) -> dict[str, Any] | None:
    """The endpoint's description once it has stopped changing, or None if it is gone. SageMaker bounds the wait."""
    started, reported = time.monotonic(), None
    while (endpoint := _describe(aws, "endpoint", name)) and endpoint["EndpointStatus"] in _CHANGING:
        news = endpoint["EndpointStatus"], int(time.monotonic() - started) // _REPORT_SECONDS
        if news != reported:
            logger.info(f"The endpoint {name} is {news[0]} ({news[1]} min)")
        reported = news
        time.sleep(POLL_SECONDS)
    return endpoint


def remove(aws: Clients, name: str, place: str) -> None:
    """Delete what belongs to the deployment that uploaded to `place`. If it stops half way, it can be run again."""
    ours = {kind: tags for kind, tags in existing(aws, name).items() if tags.get(UPLOAD_TAG) == place}
    if any(SCALING_TAG in tags for tags in ours.values()) and is_scaled(aws, name):
        gone = aws.scaling.exceptions.ObjectNotFoundException
        with attempting(f"end the autoscaling of {name}"), contextlib.suppress(gone):
            aws.scaling.deregister_scalable_target(**scalable_target(name))  # and with it, its policy
    # An endpoint cannot be deleted while it changes, and needs all the rest for as long as it exists.
    if "endpoint" in ours and settled(aws, name):
        _delete(aws, "endpoint", name)
        settled(aws, name)
    if "endpoint_config" in ours:
        _delete(aws, "endpoint_config", name)
    storage.remove(aws, place)
    if "model" in ours:  # last, because its tag is how a second try finds the upload
        _delete(aws, "model", name)


def _describe(aws: Clients, kind: str, name: str) -> dict[str, Any] | None:
    with attempting(f"look up the {kind} {name}"):
        try:
            return getattr(aws.sagemaker, f"describe_{kind}")(**{f"{_KINDS[kind]}Name": name})
        except aws.sagemaker.exceptions.ClientError as error:
            if "Could not find" in str(error):  # SageMaker has no error code of its own for this
                return None
            raise


def _delete(aws: Clients, kind: str, name: str) -> None:
    with attempting(f"delete the {kind} {name}"):
        getattr(aws.sagemaker, f"delete_{kind}")(**{f"{_KINDS[kind]}Name": name})
    logger.info(f"Deleted the {kind} {name}")
