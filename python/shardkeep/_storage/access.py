"""Where a cloud is, and who we are there. The vendors' own libraries find the credentials.

obstore is always handed a provider. Left to itself it ignores profiles, mixes the options with the
environment, and in the end asks the machine's metadata service, which may be somebody else.
"""

import abc
import os
import re
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, ClassVar

from shardkeep._errors import CheckpointError, explain
from shardkeep._runtime.advice import option_names
from shardkeep._runtime.secrets import Secrets

_COMMON_OPTIONS = ("endpoint", "anonymous", "credential_provider", "client_options", "allow_http")
_COMMON_ALIASES = {"endpoint_url": "endpoint", "anon": "anonymous", "skip_signature": "anonymous"}
_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?(/[\w./~%-]*)?", re.ASCII
)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def from_environment(*names: str) -> str:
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
        self.identity = f"the credentials in {option_names().storage_options}"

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
                    f"{option_names().storage_options} has no '{key}' for this cloud; "
                    f"it takes {', '.join(known)}"
                )
            if value == "" and name != "session_token" and name in self.own_options:
                raise CheckpointError(f"'{key}' in {option_names().storage_options} is empty")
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
        is_anonymous = _is_true(
            self.options.get("anonymous") if speaks else from_environment(variable)
        )
        self.config["skip_signature"] = is_anonymous
        if is_anonymous:
            self.identity = "anonymous users"
        return is_anonymous
