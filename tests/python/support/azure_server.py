"""Just enough of Azure's blob service for obstore, on the objects of the GCS server.

It follows the service's documentation and checks no signature. Azurite is in neither Debian nor
conda-forge.
"""

import re
from urllib.parse import unquote

from support.gcs_test_server import HttpError, Reply, xml
from support.servers import Gcs


class Azure(Gcs):
    def respond(self, request):
        if request.query.get("comp") != "batch":
            return super().respond(request)
        lines = []
        for number, name in enumerate(re.findall(r"DELETE /[^/]+/([^ ?]+)", request.body.decode())):
            found = self._objects(request.path[0]).pop(unquote(name), None)
            lines += ["--batch", "Content-Type: application/http", f"Content-ID: {number}", ""]
            lines += [f"HTTP/1.1 {'202 Accepted' if found else '404 Not Found'}", "", ""]
        kind = {"Content-Type": "multipart/mixed; boundary=batch"}
        return Reply(202, "\r\n".join([*lines, "--batch--", ""]).encode(), kind)

    def _xml_list(self, request, bucket):
        blobs, prefixes, token = self._page(
            bucket, request.query, request.query.get("marker", ""), None
        )
        rows = [xml("BlobPrefix", Name=prefix) for prefix in prefixes]
        for blob in blobs:
            fields = {
                "Last-Modified": blob.headers()["Last-Modified"],
                "Content-Length": len(blob.data),
                "Content-Type": "application/octet-stream",
            }
            rows.append(xml("Blob", xml("Properties", **fields), Name=blob.name))
        more = {"NextMarker": token} if token else {}
        return Reply(body=xml("EnumerationResults", xml("Blobs", *rows), **more).encode())

    def _xml_api(self, request, bucket, name):
        if request.method != "PUT":
            return super()._xml_api(request, bucket, name)
        data = request.body
        if request.query.get("comp") == "block":
            self.multipart.setdefault(name, {})[request.query["blockid"]] = data
            return Reply(201)
        if request.query.get("comp") == "blocklist":
            blocks = self.multipart.pop(name)
            data = b"".join(blocks[id] for id in re.findall(r"<Uncommitted>(.*?)<", data.decode()))
        if request.headers.get("If-None-Match") == "*" and name in self._objects(bucket):
            raise HttpError(409, "BlobAlreadyExists")
        return Reply(201, headers=self._store(request, bucket, name, data, {}).headers())
