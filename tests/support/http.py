"""The service's HTTP port."""

from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families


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
