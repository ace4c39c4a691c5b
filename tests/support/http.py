"""The service's HTTP port."""

import json
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import METHODS


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """A Connect error's status, code and reason."""
        return self.status, self.json["code"], self.json["details"][0]["debug"]["reason"]


def path_of(method):
    return f"/{METHODS[method].containing_service.full_name}/{method}"


def post(server, path, body=b"{}", verb="POST", **headers):
    """`path` may be a method's name, and `body` a dict. A header that is None is left out."""
    headers = {"content_type": "application/json"} | headers
    sent = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
    with closing(HTTPConnection(server.http_address, timeout=60)) as connection:
        path = path_of(path) if path in METHODS else path
        connection.request(verb, path, json.dumps(body) if isinstance(body, dict) else body, sent)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def fetch(url, token=None, context=None):
    """The status and the text."""
    request = Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=context))
    try:
        with opener.open(request, timeout=30) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def scrape(server):
    """(metric, label values in the order of their names) → value."""
    _, text = fetch(f"{server.http_url}/metrics")
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
