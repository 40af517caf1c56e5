import pytest

from runtime.base._settings import ConfigError, Settings
from runtime.model._cluster_file import load_config

SAMPLE = """# Réglages
version = 1

[settings]
node_timeout = 20
max_message_size = "8GiB"

[autoscaler]
max_nodes = 3
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "cluster.toml"
    path.write_text(SAMPLE, encoding, newline=newline)
    assert load_config(path)[0] == Settings(node_timeout=20.0, max_message_size=8 * 2**30)


def test_an_empty_file_gives_the_defaults(tmp_path):
    (tmp_path / "cluster.toml").touch()
    assert load_config(tmp_path / "cluster.toml")[0] == Settings()


@pytest.mark.parametrize(
    ("written", "size"),
    [("512 MB", 512_000_000), ("1.5kib", 1536), (" 100 ", 100), (7, 7), (1e6, 1_000_000)],
)
def test_sizes(written, size):
    assert Settings(max_body_size=written).max_body_size == size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("version = 2\nnew_key = 1", "version 2 is newer.*upgrade"),
        ("version = '1'", "write version = 1"),
        ("[settings]\nversion = 1", "move it above"),
        ("[settings]\nmax_body_size = 8 GiB", "not valid TOML.*line 2.*max_body_size = 8 GiB"),
        ("[settings]\nnode_timeout = '''", "not valid TOML"),
        ("[settings]\nNode-Timout = 1", "'Node-Timout'; did you mean node_timeout"),
        ("[settings]\ncolour = 1", "'colour'; the settings are heartbeat_interval"),
        ("[setings]\n", "'setings'; did you mean .settings."),
        ("[cluster]\nnode_timeout = 5", "'cluster'; did you mean .settings."),
        ("node_timeout = 5", "put node_timeout under a .settings. line"),
        ("colour = []", "unknown key 'colour'"),
        ("[[settings]]", "must be a table"),
        ("[settings]\nnode_timeout = '5s'", "node_timeout is '5s'; write a number of seconds"),
        ("[settings]\nnode_timeout = true", "node_timeout is True"),
        ("[settings]\nnode_timeout = 0", "node_timeout is 0; use more than 0"),
        ("[settings]\nnode_timeout = nan", "node_timeout is nan"),
        ("[settings]\nnode_timeout = inf", "node_timeout is inf"),
        ("[settings]\nmax_body_size = -1", "max_body_size is -1; use at least 1 byte"),
        ("[settings]\nmax_body_size = '8G'", "max_body_size is '8G'.*8GiB"),
        ("[settings]\nmax_body_size = 1.5", "whole number of bytes"),
        ("[settings]\nheartbeat_interval = 3", "silence_timeout .3. must be longer than heartbeat_interval"),
        ("[settings]\nsilence_timeout = 20", "unreachable_timeout .15. must be at least silence_timeout"),
        ("[settings]\nmax_connections = '2 KB'", "max_connections is '2 KB'; write a whole number"),
        ("[settings]\nmax_connections = -1", "max_connections is -1"),
        ("[settings]\ntrusted_proxies = ['lb.local']", "'lb.local' does not appear.*list of IP addresses"),
        ("[settings]\ntrusted_proxies = ['10.0.0.1/8']", "10.0.0.1/8 has host bits set"),
        ("[settings]\ntrusted_proxies = true", "trusted_proxies is True"),
        ("version =\xa01", "retype the no-break space"),
        ("```toml", "delete the Markdown fence"),
        ("\n# caf\udce9", "line 2 is not UTF-8"),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_and_the_fix(tmp_path, text, expected):
    path = tmp_path / "cluster.toml"
    path.write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(ConfigError, match=expected) as caught:
        load_config(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


def test_a_path_that_is_not_a_file(tmp_path):
    with pytest.raises(ConfigError, match="missing.toml: there is no such file"):
        load_config(tmp_path / "missing.toml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)


def test_settings_made_in_code_are_checked_too():
    with pytest.raises(ConfigError, match="stall_timeout is -1"):
        Settings(stall_timeout=-1)


@pytest.mark.parametrize(
    ("written", "proxies"),
    [("10.0.0.7, fd00::/8", ("10.0.0.7", "fd00::/8")), (["::1", "*"], ("*",)), ([], ()), ("", ())],
)
def test_trusted_proxies_are_a_list_or_one_string_with_commas(written, proxies):
    assert Settings(trusted_proxies=written).trusted_proxies == proxies
