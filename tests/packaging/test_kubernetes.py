"""The manifest's container as a plain process, since there is no cluster here."""

import yaml

from tests.support.http import fetch
from tests.support.release import ROOT
from tests.support.server import Server
from tests.support.waiting import wait_for


def test_the_probes_tell_an_outage_and_a_drain_from_a_dead_process(redis):
    deployment, service = yaml.safe_load_all((ROOT / "deploy/kubernetes.yml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports == {each["name"]: each["port"] for each in service["spec"]["ports"]}
    assert "EXPOSE {grpc} {http}".format(**ports) in (ROOT / "Dockerfile").read_text()

    def probes():
        kinds = "startupProbe", "livenessProbe", "readinessProbe"
        return [fetch(server.http_url + container[each]["httpGet"]["path"])[0] for each in kinds]

    secret = {"BANDITD_REDIS": redis.url, "BANDITD_ADMIN_TOKEN": "secret"}
    with Server(None, *container["args"][1:], env=secret) as server:
        assert probes() == [200, 200, 200]
        redis.kill()
        wait_for(lambda: probes() == [200, 200, 503])
        redis.start()
        wait_for(lambda: probes() == [200, 200, 200])
        server.process.terminate()
        wait_for(lambda: probes() == [200, 200, 503])
