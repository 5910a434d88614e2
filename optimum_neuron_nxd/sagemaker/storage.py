"""The export in S3. A list of its files lies beside it, so that removing it touches nothing else."""

import json

from tqdm import tqdm

from optimum_neuron_nxd.errors import InputError
from optimum_neuron_nxd.files import json_bytes
from optimum_neuron_nxd.report import logger
from optimum_neuron_nxd.sagemaker.artifact import Artifact
from optimum_neuron_nxd.sagemaker.aws import Clients, DeploymentError, attempting


def check_bucket(aws: Clients, place: str) -> None:
    bucket, _ = _split(place)
    with attempting(f"reach the bucket {bucket}, which must exist and be open to you"):
        headers = aws.s3.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
    if (region := headers.get("x-amz-bucket-region", aws.region)) != aws.region:
        raise InputError(
            f"The bucket {bucket} is in {region}, and the endpoint would be in {aws.region}. SageMaker needs them in "
            "one region: change s3_uri or region."
        )


def upload(aws: Clients, place: str, artifact: Artifact) -> None:
    bucket, prefix = _split(place)
    logger.info(f"Uploading {len(artifact.files)} files to {place}")
    with (
        attempting(f"upload to {place}"),
        tqdm(total=artifact.size, desc="Uploading", unit="B", unit_scale=True) as bar,
    ):
        # First, so that it covers an upload that stops half way.
        aws.s3.put_object(Bucket=bucket, Key=_list_key(prefix), Body=json_bytes(list(artifact.files)))
        for name, path in artifact.files.items():
            aws.s3.upload_file(str(path), bucket, prefix + name, Callback=bar.update)


def remove(aws: Clients, place: str) -> None:
    bucket, prefix = _split(place)
    with attempting(f"delete the files in {place}"):
        try:
            listed = aws.s3.get_object(Bucket=bucket, Key=_list_key(prefix))["Body"].read()
        except (aws.s3.exceptions.NoSuchKey, aws.s3.exceptions.NoSuchBucket):
            logger.info(f"No upload is listed for {place}, so nothing there is deleted")
            return
        try:
            keys = [prefix + name for name in json.loads(listed)]
        except (ValueError, TypeError):
            raise DeploymentError(
                f"s3://{bucket}/{_list_key(prefix)} is damaged. Delete it and the files in {place} yourself."
            ) from None
        for key in (*keys, _list_key(prefix)):
            aws.s3.delete_object(Bucket=bucket, Key=key)
    logger.info(f"Deleted the upload in {place}")


def _split(place: str) -> tuple[str, str]:
    bucket, _, prefix = place.removeprefix("s3://").partition("/")
    return bucket, prefix


def _list_key(prefix: str) -> str:
    return f"{prefix.rstrip('/')}.json"
