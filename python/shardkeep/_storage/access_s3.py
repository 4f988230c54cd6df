"""The endpoint and the credentials for s3:// URLs."""

import os
import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any, ClassVar

from shardkeep._errors import StorageError, UsageError
from shardkeep._runtime.advice import option_names
from shardkeep._storage.access import Access, from_environment


class Amazon(Access):
    """Access to a bucket of Amazon S3, or of any server that speaks its protocol."""

    extra = "s3"
    packages: ClassVar = {"botocore": "botocore"}
    variables = ("AWS_", "HOME")
    files = ("~/.aws/credentials", "~/.aws/config")
    store_class = "S3Store"
    cloud_options = ("profile", "access_key_id", "secret_access_key", "session_token", "region")
    passed_options = (
        "checksum_algorithm",
        "request_payer",
        "s3_express",
        "server_side_encryption",
        "sse_bucket_key_enabled",
        "sse_customer_key_base64",
        "sse_kms_key_id",
        "virtual_hosted_style_request",
    )
    aliases: ClassVar = {
        "key": "access_key_id",
        "secret": "secret_access_key",
        "token": "session_token",
        "region_name": "region",
        "requester_pays": "request_payer",
    }

    def _resolve(self) -> None:
        import botocore.session

        session = self._session = botocore.session.Session(profile=self.options.get("profile"))
        profile = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        endpoint = (
            from_environment("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            or services.get("s3", {}).get("endpoint_url")
            or profile.get("endpoint_url")
        )
        # obstore lets a variable for the second key win over an argument for the first.
        self._use_endpoint(endpoint, "endpoint", "aws_endpoint_url_s3")
        ambient = from_environment("AWS_REGION") or session.get_config_variable("region")
        region = self.options.get("region") or ambient or "us-east-1"
        if not re.fullmatch(r"[\w-]+", str(region), re.ASCII):
            raise UsageError(f"'{region}' is not the name of a region, as eu-west-1 is")
        self.config |= {"region": region, "disable_bulk_delete": True}
        if bundle := session.get_config_variable("ca_bundle"):
            with open(os.path.expanduser(bundle), "rb") as file:
                given = self.options.get("client_options", {})
                self.options["client_options"] = {"root_certificate": file.read()} | given
        if not self._wants_anonymous("AWS_SKIP_SIGNATURE") and self.provider is None:
            self._find_credentials()

    def _find_credentials(self) -> None:
        """Takes the keys in the options, or else whatever botocore's chain of providers finds."""
        names = ("access_key_id", "secret_access_key", "session_token")
        key, secret, token = map(self.options.get, names)
        if any(part is not None for part in (key, secret, token)):
            if not (key and secret):
                raise UsageError(
                    f"{option_names().storage_options} needs both access_key_id and "
                    "secret_access_key"
                )
            self._use_fixed_credential(access_key_id=key, secret_access_key=secret, token=token)
            return
        credentials = self._session.get_credentials()
        if credentials is None:
            raise StorageError(
                "there are no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                f"AWS_SECRET_ACCESS_KEY, or pass {option_names().anonymous}"
            )
        self.identity = f"the AWS credentials from {credentials.method}"

        def provide() -> dict[str, Any]:
            now = credentials.get_frozen_credentials()  # botocore keeps them good for ten minutes
            return {
                "access_key_id": now.access_key,
                "secret_access_key": now.secret_key,
                "token": now.token,
                "expires_at": datetime.now(timezone.utc) + timedelta(minutes=9),
            }

        self._use_provider(provide)

    def find_region(self) -> None:
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        tried = self.config["region"]
        config = Config(signature_version=UNSIGNED, connect_timeout=3, retries={"max_attempts": 2})
        client = self._session.create_client(
            "s3", tried, endpoint_url=self.endpoint or None, config=config
        )
        reply: dict[str, Any] = {}
        try:
            with suppress(BotoCoreError):
                reply = client.head_bucket(Bucket=self.bucket)
        except ClientError as error:  # a refusal names the region too
            reply = error.response
        headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        region = headers.get("x-amz-bucket-region", tried)
        if region == tried:
            raise StorageError(
                f"the bucket is not in the region {tried}, and the server does not say where; set "
                "AWS_REGION, and check the endpoint"
            )
        if "region" in self.options:
            raise UsageError(
                f"the bucket is in the region {region}, but {option_names().storage_options} "
                f"says {tried}; correct that, or leave it out"
            )
        self.config["region"] = region
