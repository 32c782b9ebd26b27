"""docker-compose.yml, as Compose itself reads it. No container is started."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.slow


def has_compose_plugin() -> bool:
    return subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0


def resolved(*arguments: str, **variables: str) -> dict:
    local = ROOT / ".tools/conda/bin/docker-compose"
    if local.exists():
        command = [str(local)]
    elif shutil.which("docker") and has_compose_plugin():
        command = ["docker", "compose"]
    else:
        pytest.skip("no Compose: install Docker's plugin, or micromamba and run `make setup`")
    done = subprocess.run(
        [*command, *arguments, "config", "--format", "json"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def published(service: dict) -> dict[int, int]:
    return {int(port["published"]): port["target"] for port in service.get("ports", [])}


def mounted(service: dict, suffix: str) -> tuple[str, dict]:
    (mount,) = (each for each in service["volumes"] if each["source"].endswith(suffix))
    return mount["target"], yaml.safe_load(Path(mount["source"]).read_text())


@pytest.fixture(scope="module")
def services():
    return resolved("--profile", "tempo")


def test_jaeger_alone_starts_by_default_on_the_standard_ports():
    default = resolved()
    assert default.keys() == {"jaeger", "jaeger-volume"}
    assert published(default["jaeger"]) == {4317: 4317, 4318: 4318, 16686: 16686}


def test_the_tempo_profile_adds_tempo_and_grafana_on_other_ports(services):
    assert services.keys() == {"jaeger", "jaeger-volume", "tempo", "grafana"}
    ports = [port for service in services.values() for port in published(service)]
    assert len(ports) == len(set(ports))


def test_every_image_is_pinned_and_every_port_is_on_loopback(services):
    for service in services.values():
        assert service["image"].rpartition(":")[2].replace(".", "").isdigit()
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


def test_a_port_that_is_taken_can_be_moved():
    assert published(resolved(JAEGER_OTLP_HTTP_PORT="5318")["jaeger"])[5318] == 4318


def test_jaeger_runs_the_tested_configuration_and_keeps_its_data_in_a_volume(services):
    jaeger = services["jaeger"]
    target, configuration = mounted(jaeger, "deploy/jaeger.yaml")
    extensions = configuration["extensions"]
    (volume,) = (each for each in jaeger["volumes"] if each["type"] == "volume")
    directories = extensions["jaeger_storage"]["backends"]["disk"]["badger"]["directories"]

    assert jaeger["command"] == ["--config", target]
    assert all(f":-{volume['target']}}}/" in path for path in directories.values())
    assert services["jaeger-volume"]["volumes"] == [volume]
    assert ":-13133}" in extensions["healthcheckv2"]["http"]["endpoint"]
    assert jaeger["healthcheck"]["test"][-1].endswith(":13133/status")


def test_jaegers_page_gets_its_configuration(services):
    target, page = mounted(services["jaeger"], "deploy/jaeger-ui.json")
    assert services["jaeger"]["environment"]["JAEGER_UI_CONFIG"] == target
    assert page["search"]["maxLookback"]["value"] == "2w"  # As long as Jaeger keeps spans.


def test_tempo_is_set_not_to_cut_prompts_and_grafana_points_at_it(services):
    target, tempo = mounted(services["tempo"], "deploy/tempo.yaml")
    _, grafana = mounted(services["grafana"], "deploy/grafana-datasources.yaml")

    assert f"-config.file={target}" in services["tempo"]["command"]
    assert tempo["distributor"]["max_attribute_bytes"] == 0
    assert tempo["overrides"]["defaults"]["global"]["max_bytes_per_trace"] == 0
    assert tempo["query_frontend"]["query_end_cutoff"] == "0s"
    assert tempo["live_store"]["wal"]["ingestion_time_range_slack"] == "336h"
    assert not {"ingester", "compactor"} & tempo.keys()  # Tempo 3 refuses both
    assert grafana["datasources"][0]["url"] == f"http://tempo:{tempo['server']['http_listen_port']}"
