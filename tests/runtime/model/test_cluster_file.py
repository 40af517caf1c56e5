import re

import pytest

from runtime import ConfigError
from runtime.autoscaler.providers import NodeType, Provider
from runtime.model._cluster_file import load_config, parse_scaling
from tests.e2e.shell import CHECKOUT

SAMPLE = """[provider]
type = "local"

[autoscaler]
max_nodes = 5

[node_types.small]
resources = { CPU = 2, memory = "8GiB" }
labels = { zone = "café" }
min = 1
max = 3
"""


@pytest.mark.parametrize(("memory", "size"), [("8GiB", 8 * 2**30), ("512 MB", 512e6)])
def test_a_file_saved_on_windows(tmp_path, memory, size):
    (path := tmp_path / "cluster.toml").write_text(
        SAMPLE.replace("8GiB", memory), "utf-8-sig", newline="\r\n"
    )
    policy, provider = parse_scaling(load_config(path)[1])
    assert policy.node_types == {
        "small": NodeType("small", {"CPU": 2, "memory": size}, {"zone": "café"}, 1, 3)
    }
    assert policy.max_nodes == 5
    assert isinstance(provider, Provider)


def test_with_no_provider_there_is_nothing_to_launch_with():
    _, provider = parse_scaling({})
    assert provider is None
    assert not hasattr(provider, "launch") and not hasattr(provider, "terminate")


def test_the_manuals_sample_is_valid(tmp_path):
    sample = re.search(r"```toml\n(.*?)```", (CHECKOUT / "docs/guides/scaling.md").read_text(), re.DOTALL)[1]
    (tmp_path / "cluster.toml").write_text(sample)
    policy, _ = parse_scaling(load_config(tmp_path / "cluster.toml")[1])
    assert list(policy.node_types) == ["small", "gpu"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "resources =",
            "resouces =",
            "[node_types.small] there is no key 'resouces'; did you mean resources?",
        ),
        ("max = 3", "max_workers = 3", "'max_workers'; did you mean max?"),
        ("max = 3", "", "max is missing; write"),
        ("max = 3", "max = '3'", "max is '3'; write a whole number"),
        ("min = 1", "min = -1", "min is -1; write a whole number from 0 up"),
        ("min = 1", "min = 4", "[node_types.small] min (4) is above max (3); lower min or raise max"),
        (
            "CPU = 2",
            "CPU = -2",
            "[node_types.small] resources: the amount of CPU must be 0, or a number from",
        ),
        ("CPU = 2", "cpus = 2", "'cpus' would be a resource of your own; write CPU"),
        ("CPU = 2", "GPU = 1.5", "resources: GPU is 1.5; write a whole number"),
        ("8GiB", "8 gigs", "memory is '8 gigs'; write"),
        ('"café"', "1", "labels must map text to text"),
        ("zone", '"runtime/instance"', "is set by the autoscaler"),
        ("node_types.small", "node_types.Small_1", "'Small_1' cannot name a type"),
        ("node_types.small", "node_type.small", "no table 'node_type'; did you mean node_types?"),
        ("node_types.small", "node_types", "put it under a line like [node_types.small]"),
        ("[node_types.small]", "[[node_types]]", "in single brackets"),
        ("max_nodes = 5", "max_nodes = 0", "[autoscaler] max_nodes (0) is below the node types' minimums"),
        ("max_nodes = 5", "idle_timout = 5", "did you mean idle_timeout?"),
        ("max_nodes = 5", "idle_timeout = -5", "idle_timeout is -5; use more than 0"),
        ('"local"', '"locl"', "[provider] type is 'locl'; did you mean \"local\"?"),
        ('"local"', '"no_such_module:Cloud"', "cannot be imported"),
        ('"local"', '"json:dumps"', "is no provider"),
        ('"local"', '"local"\nregion = 1', "[provider] there is no key 'region'"),
        ('[provider]\ntype = "local"', "", "add [provider]"),
        ("[provider]", "[settings]\nscaling_events = 'no'\n[provider]", "write true or false"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, old, new, expected):
    (path := tmp_path / "cluster.toml").write_text(SAMPLE.replace(old, new), "utf-8")
    with pytest.raises(ConfigError, match=f"^{re.escape(str(path))}: .*{re.escape(expected)}.*$"):
        load_config(path)
