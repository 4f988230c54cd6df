"""Where a cloud is, and who we are there. The vendors' own libraries find the credentials.

obstore is always handed a provider. Left to itself it ignores profiles, mixes the options with the
environment, and in the end asks the machine's metadata service, which may be somebody else.
"""

import abc
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any, ClassVar

from shardkeep._errors import CheckpointError, explain
from shardkeep._secrets import Secrets

_COMMON_OPTIONS = ("endpoint", "anonymous", "credential_provider", "client_options", "allow_http")
_COMMON_ALIASES = {"endpoint_url": "endpoint", "anon": "anonymous", "skip_signature": "anonymous"}
_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?(/[\w./~%-]*)?", re.ASCII
)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _may_pass(error: Exception) -> bool:
    kinds = "Transport|Connection|Timeout|CredentialRetrieval|ServiceRe"
    return bool(getattr(error, "retryable", False) or re.search(kinds, type(error).__name__))


def _cleaned(name: str, value: Any) -> Any:
    """A token that was read from a file ends in a line break, which obstore would panic at."""
    if isinstance(value, str) and not (value := value.strip()).isprintable():
        raise CheckpointError(f"the {name} has a control character in it")
    return value


class Access(abc.ABC):
    extra: ClassVar[str]
    # Modules, and the packages that have them.
    packages: ClassVar[dict[str, str]]
    # The beginnings of the environment variables, and the files, that credentials come from.
    variables: ClassVar[tuple[str, ...]]
    files: ClassVar[tuple[str, ...]] = ()
    store_class: ClassVar[str]
    own_options: ClassVar[tuple[str, ...]]
    # Options that go to obstore as they are.
    passed_options: ClassVar[tuple[str, ...]] = ()
    # As fsspec and others call them.
    aliases: ClassVar[dict[str, str]]

    def __init__(self, bucket: str, options: dict[str, Any], secrets: Secrets) -> None:
        self.bucket = bucket
        self.secrets = secrets
        self.endpoint = ""
        self.options = self._normalise(options)
        self.config = {k: v for k, v in self.options.items() if k in self.passed_options}
        self.provider = self.options.get("credential_provider")
        self.identity = "the credentials in storage_options="

    def _normalise(self, options: dict[str, Any]) -> dict[str, Any]:
        known = (*self.own_options, *_COMMON_OPTIONS, *self.passed_options)
        options = dict(options)
        options = dict(options.pop("client_kwargs", None) or {}) | options
        normal = {}
        for key, value in options.items():
            name = re.sub(r"^(aws|google|azure_storage|azure)_", "", key.lower())
            name = (_COMMON_ALIASES | self.aliases).get(name, name)
            if name not in known:
                raise CheckpointError(
                    f"storage_options= has no '{key}' for this cloud; it takes {', '.join(known)}"
                )
            if value == "" and name != "session_token" and name in self.own_options:
                raise CheckpointError(f"'{key}' in storage_options= is empty")
            if value is not None:
                normal[name] = value
        return normal

    def settle(self) -> None:
        """Finds the endpoint and the credentials. It may wait for the network."""
        try:
            self._settle()
        except CheckpointError:
            raise
        except Exception as error:
            reason = explain(error).partition("\n")[0]
            if _may_pass(error):
                raise ConnectionError(reason) from None
            raise CheckpointError(f"the credentials cannot be had ({reason})") from None

    @abc.abstractmethod
    def _settle(self) -> None: ...

    def find_region(self) -> None:
        raise CheckpointError("the server says that the bucket is elsewhere; check the endpoint")

    def about_denial(self) -> str:
        return (
            f"access is denied to {self.identity}. A load needs to list and read, and a save also "
            "to write and delete"
        )

    def make_store(self, client_options: dict[str, Any], retries: dict[str, Any]) -> Any:
        import obstore.store

        return getattr(obstore.store, self.store_class)(
            self.bucket,
            config=self.config,
            credential_provider=self.provider,
            client_options=client_options
            | {"allow_http": _is_true(self.options.get("allow_http", True))}
            | self.options.get("client_options", {}),
            retry_config=retries,
        )

    def _use_endpoint(self, ambient: str | None, *keys: str) -> None:
        self.endpoint = str(self.options.get("endpoint") or ambient or "").rstrip("/")
        found = _ENDPOINT.fullmatch(self.endpoint)
        if self.endpoint and not (found and int(found[2] or 0) < 1 << 16):
            raise CheckpointError(
                f"the endpoint must look like https://host:port, and not like '{self.endpoint}'"
            )
        if self.endpoint:
            self.config.update(dict.fromkeys(keys, self.endpoint))

    def _use_fixed(self, **credential: Any) -> None:
        self._use(lambda: credential | {"expires_at": None})

    def _use(self, provider: Callable[[], Any]) -> None:
        def fetch() -> dict[str, Any]:
            credential = {name: _cleaned(name, value) for name, value in provider().items()}
            self.secrets.add(*credential.values())
            return credential

        last = fetch()  # so that a failure shows now, and not as some request's
        unused = [last]

        def provide() -> dict[str, Any]:
            nonlocal last
            if unused:
                return unused.pop()
            try:
                last = fetch()
            except Exception as error:
                if not _may_pass(error):
                    raise
                # They are renewed minutes early, so the old ones may outlast the trouble.
                if (end := last["expires_at"]) is None or end < datetime.now(timezone.utc):
                    raise ConnectionError(explain(error)) from None
            return last

        self.provider = provide

    def _wants_anonymous(self, variable: str) -> bool:
        """The environment decides only if the options say nothing of who we are."""
        neutral = {"endpoint", "region", "account_name", "client_options", "allow_http", "project"}
        speaks = self.options.keys() - neutral - set(self.passed_options)
        is_anonymous = _is_true(self.options.get("anonymous") if speaks else _variable(variable))
        self.config["skip_signature"] = is_anonymous
        if is_anonymous:
            self.identity = "anonymous users"
        return is_anonymous


class Amazon(Access):
    extra = "s3"
    packages: ClassVar = {"botocore": "botocore"}
    variables = ("AWS_", "HOME")
    files = ("~/.aws/credentials", "~/.aws/config")
    store_class = "S3Store"
    own_options = ("profile", "access_key_id", "secret_access_key", "session_token", "region")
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

    def _settle(self) -> None:
        import botocore.session

        session = self._session = botocore.session.Session(profile=self.options.get("profile"))
        profile = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        endpoint = (
            _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            or services.get("s3", {}).get("endpoint_url")
            or profile.get("endpoint_url")
        )
        # obstore lets a variable for the second key win over an argument for the first.
        self._use_endpoint(endpoint, "endpoint", "aws_endpoint_url_s3")
        ambient = _variable("AWS_REGION") or session.get_config_variable("region")
        region = self.options.get("region") or ambient or "us-east-1"
        if not re.fullmatch(r"[\w-]+", str(region), re.ASCII):
            raise CheckpointError(f"'{region}' is not the name of a region, as eu-west-1 is")
        self.config |= {"region": region, "disable_bulk_delete": True}
        if bundle := session.get_config_variable("ca_bundle"):
            with open(os.path.expanduser(bundle), "rb") as file:
                given = self.options.get("client_options", {})
                self.options["client_options"] = {"root_certificate": file.read()} | given
        if not self._wants_anonymous("AWS_SKIP_SIGNATURE") and self.provider is None:
            self._find_credentials()

    def _find_credentials(self) -> None:
        key, secret, token = map(self.options.get, self.own_options[1:4])
        if any(part is not None for part in (key, secret, token)):
            if not (key and secret):
                raise CheckpointError(
                    "storage_options= needs both access_key_id and secret_access_key"
                )
            self._use_fixed(access_key_id=key, secret_access_key=secret, token=token)
            return
        credentials = self._session.get_credentials()
        if credentials is None:
            raise CheckpointError(
                "there are no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                'AWS_SECRET_ACCESS_KEY, or pass storage_options={"anonymous": True}'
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

        self._use(provide)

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
            raise CheckpointError(
                f"the bucket is not in the region {tried}, and the server does not say where; set "
                "AWS_REGION, and check the endpoint"
            )
        if "region" in self.options:
            raise CheckpointError(
                f"the bucket is in the region {region}, but storage_options= says {tried}; correct "
                "that, or leave it out"
            )
        self.config["region"] = region


class Google(Access):
    extra = "gs"
    packages: ClassVar = {"google.auth": "google-auth", "requests": "requests"}
    variables = ("GOOGLE_", "STORAGE_EMULATOR_HOST", "CLOUDSDK_", "HOME")
    files = ("~/.config/gcloud/application_default_credentials.json",)
    store_class = "GCSStore"
    own_options = ("credentials", "bearer_token", "project")
    aliases: ClassVar = {"base_url": "endpoint"} | dict.fromkeys(
        ("token", "service_account", "service_account_key", "application_credentials"),
        "credentials",
    )
    _SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)

    def _settle(self) -> None:
        emulator = _variable("STORAGE_EMULATOR_HOST")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        self._use_endpoint(emulator or _variable("GOOGLE_BASE_URL"), "base_url")
        given = self.options.get("credentials")
        if given == "anon" or type(given).__name__ == "AnonymousCredentials":
            self.options["anonymous"] = True
        if self._wants_anonymous("GOOGLE_SKIP_SIGNATURE"):
            self._use_fixed(token="-")  # obstore wants one for a write all the same
        elif self.provider is not None:
            pass
        elif "bearer_token" in self.options:
            self._use_fixed(token=self.options["bearer_token"])
        elif given is not None:
            self._use_google(None if given == "google_default" else given)
        elif token := _variable("GOOGLE_BEARER_TOKEN"):
            self.identity = "GOOGLE_BEARER_TOKEN"
            self._use_fixed(token=token)
        elif emulator and "endpoint" not in self.options:
            self.identity = "users of STORAGE_EMULATOR_HOST, who have no credentials"
            self._use_fixed(token="-")
        else:
            self.identity = "Google's default credentials"
            names = (f"GOOGLE_SERVICE_ACCOUNT{end}" for end in ("", "_PATH", "_KEY"))
            self._use_google(_variable(*names) or None)

    def _use_google(self, source: Any) -> None:
        """From a file, its JSON, a Credentials object, or by default."""
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider

        if isinstance(source, str) and source.lstrip().startswith("{"):
            source = json.loads(source)
        if source is None:
            source, _ = google.auth.default(self._SCOPES)
        elif isinstance(source, dict):
            source, _ = google.auth.load_credentials_from_dict(source, self._SCOPES)
        elif isinstance(source, (str, os.PathLike)):
            if not os.path.isfile(path := os.path.expanduser(source)):  # it may be a token
                raise CheckpointError("the Google credentials that were given are not in a file")
            source, _ = google.auth.load_credentials_from_file(path, self._SCOPES)
        if source.valid and source.expiry is None:  # a bare token, which cannot be renewed
            self._use_fixed(token=source.token)
        else:
            self._use(GoogleCredentialProvider(source))


class Azure(Access):
    extra = "az"
    packages: ClassVar = {"azure.identity": "azure-identity"}
    variables = ("AZURE_",)
    store_class = "AzureStore"
    own_options = ("account_name", "connection_string", "account_key", "sas_token", "credential")
    aliases: ClassVar = {"access_key": "account_key", "sas_key": "sas_token"}

    def _settle(self) -> None:
        from azure.core.utils import parse_connection_string
        from obstore.auth.azure import AzureCredentialProvider

        is_anonymous = self._wants_anonymous("AZURE_SKIP_SIGNATURE")
        given = {name: self.options.get(name) for name in self.own_options[1:]}
        if not any(given.values()) and self.provider is None and not is_anonymous:
            self.identity = "Azure's default credentials"
            given |= {
                "connection_string": _variable("AZURE_STORAGE_CONNECTION_STRING"),
                "account_key": _variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
                "sas_token": _variable("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
            }
        fields = parse_connection_string(text) if (text := given["connection_string"]) else {}
        account = self.options.get("account_name") or fields.get("accountname")
        account = account or _variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
        if not re.fullmatch(r"\w+", str(account), re.ASCII):
            raise CheckpointError(
                "az:// URLs need the name of the storage account; set AZURE_STORAGE_ACCOUNT_NAME, "
                "or account_name in storage_options="
            )
        self.config["account_name"] = account
        suffix = fields.get("endpointsuffix", "core.windows.net")
        ambient = fields.get("blobendpoint") or _variable("AZURE_STORAGE_ENDPOINT")
        self._use_endpoint(ambient or f"https://{account}.blob.{suffix}", "endpoint")
        if is_anonymous or self.provider is not None:
            return
        if key := fields.get("accountkey") or given["account_key"]:
            self._use_fixed(access_key=key)
        elif token := fields.get("sharedaccesssignature") or given["sas_token"]:
            self._use_fixed(sas_token=token.lstrip("?"))
        else:
            self._use(AzureCredentialProvider(given["credential"]))


CLOUDS: dict[str, type[Access]] = {"s3": Amazon, "gs": Google, "az": Azure}
