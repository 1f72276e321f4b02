"""Calls a local stand-in for AWS with boto3. Its arguments are the stand-in's URL, and the jobs to do."""

import os
import sys

ACCESS_KEY, SECRET_KEY, REGION = "MADEUPACCESSKEY", "made-up-secret-key", "eu-west-1"
ROW = {"TableName": "users", "Key": {"id": {"S": "7"}}}
UPLOAD = b"A line of the report.\n" * 200


def client(service, attempts=1):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": attempts, "mode": "legacy"})
    return boto3.client(
        service, REGION, endpoint_url=url, aws_access_key_id=ACCESS_KEY, aws_secret_access_key=SECRET_KEY, config=config
    )


def status(reply):
    return reply["ResponseMetadata"]["HTTPStatusCode"]


def put_object():
    return client("s3").put_object(Bucket="reports", Key="latest", Body=UPLOAD)["ETag"]


def head_object():
    return client("s3").head_object(Bucket="reports", Key="latest")["ContentLength"]


def put_metrics():
    """There are enough that botocore packs them with gzip, and signs the packed bytes."""
    metrics = [{"MetricName": f"queue-length-{number}", "Value": number} for number in range(600)]
    return status(client("cloudwatch").put_metric_data(Namespace="shop", MetricData=metrics))


def sign_accept_encoding():
    """The SDK for Go signs that header."""

    def ask_for_identity(request, **_):
        request.headers["Accept-Encoding"] = "identity"

    dynamodb = client("dynamodb")
    dynamodb.meta.events.register("before-sign", ask_for_identity)
    return status(dynamodb.get_item(**ROW))


def get_delete_get():
    dynamodb = client("dynamodb")
    return [status(operation(**ROW)) for operation in (dynamodb.get_item, dynamodb.delete_item, dynamodb.get_item)]


def delete_with_retries():
    return status(client("dynamodb", attempts=3).delete_item(**ROW))


def ask_bedrock():
    bedrock, model = client("bedrock-runtime"), "anthropic.claude-sonnet-4-5-20250929-v1:0"
    bedrock.converse(modelId=model, messages=[{"role": "user", "content": [{"text": "Hello."}]}])
    return status(bedrock.invoke_model(modelId=model, body='{"messages": [{"role": "user", "content": "Hello."}]}'))


if __name__ == "__main__":
    # These are set here, since a trial is given none of the test's variables.
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
    )
    from botocore.exceptions import BotoCoreError, ClientError

    url, *jobs = sys.argv[1:]
    for job in jobs:
        try:
            print(job, globals()[job]())
        except (BotoCoreError, ClientError) as error:
            print(job, "failed:", error)
