"""The endpoint and the credentials for az:// URLs."""

import re
from typing import ClassVar

from shardkeep._errors import UsageError
from shardkeep._runtime.advice import option_names
from shardkeep._storage.access import Access, from_environment


class Azure(Access):
    """Access to a container of Azure Blob Storage."""

    extra = "az"
    packages: ClassVar = {"azure.identity": "azure-identity"}
    variables = ("AZURE_",)
    store_class = "AzureStore"
    cloud_options = ("account_name", "connection_string", "account_key", "sas_token", "credential")
    aliases: ClassVar = {"access_key": "account_key", "sas_key": "sas_token"}

    def _resolve(self) -> None:
        from azure.core.utils import parse_connection_string
        from obstore.auth.azure import AzureCredentialProvider

        is_anonymous = self._wants_anonymous("AZURE_SKIP_SIGNATURE")
        names = ("connection_string", "account_key", "sas_token", "credential")
        given = {name: self.options.get(name) for name in names}
        if not any(given.values()) and self.provider is None and not is_anonymous:
            self.identity = "Azure's default credentials"
            given |= {
                "connection_string": from_environment("AZURE_STORAGE_CONNECTION_STRING"),
                "account_key": from_environment("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
                "sas_token": from_environment("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
            }
        fields = parse_connection_string(text) if (text := given["connection_string"]) else {}
        account = self.options.get("account_name") or fields.get("accountname")
        account = account or from_environment("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
        if not re.fullmatch(r"\w+", str(account), re.ASCII):
            raise UsageError(
                "az:// URLs need the name of the storage account; set AZURE_STORAGE_ACCOUNT_NAME, "
                f"or account_name in {option_names().storage_options}"
            )
        self.config["account_name"] = account
        suffix = fields.get("endpointsuffix", "core.windows.net")
        ambient = fields.get("blobendpoint") or from_environment("AZURE_STORAGE_ENDPOINT")
        self._use_endpoint(ambient or f"https://{account}.blob.{suffix}", "endpoint")
        if is_anonymous or self.provider is not None:
            return
        if key := fields.get("accountkey") or given["account_key"]:
            self._use_fixed_credential(access_key=key)
        elif token := fields.get("sharedaccesssignature") or given["sas_token"]:
            self._use_fixed_credential(sas_token=token.lstrip("?"))
        else:
            self._use_provider(AzureCredentialProvider(given["credential"]))
