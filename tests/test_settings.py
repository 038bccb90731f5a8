import pytest

from mag import settings
from mag.cli.options import as_options
from mag.engine import EngineOptions
from mag.engine.governor.limits import usual_file
from mag.server import ServerOptions
from mag.settings import SettingError, Settings

GIB = 1 << 30


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    path = settings.config_file()
    path.parent.mkdir()
    return path


def test_the_defaults_are_those_of_the_engine_and_the_server(config):
    assert as_options(EngineOptions, settings.load()) == EngineOptions(limits=usual_file())
    assert as_options(ServerOptions, settings.load()) == ServerOptions()


def test_every_setting_reaches_the_engine_or_the_server():
    of_the_command = {"replicas", "cluster"}  # how many engines there are, and where
    options = vars(EngineOptions()).keys() | vars(ServerOptions()).keys()
    assert set(settings.SPECS) - of_the_command <= options


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text('version = 1\nport = 1\nidle = 1\nkv = "f16"\nmemory = "2GiB"\ntune = false')
    monkeypatch.setenv("MAG_PORT", "2")
    monkeypatch.setenv("MAG_IDLE", "2m")
    monkeypatch.setenv("MAG_KV", "")
    loaded = settings.load({"port": "3", "idle": None, "memory": "auto"})
    assert loaded == Settings(port=3, idle=120, kv="f16", memory=None, tune=False)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GiB", 8 * GIB),
        ("8 gib", 8 * GIB),
        ("8G", 8 * GIB),
        ("8GB", 8 * 10**9),
        ("1.5Gi", 3 * GIB // 2),
        ("512MiB", GIB // 2),
        ("8589934592", 8 * GIB),
        ("100B", 100),
    ],
)
def test_sizes(config, text, size):
    assert settings.load({"memory": text}).memory == size


@pytest.mark.parametrize("text", ["off", "0", "0GiB"])
def test_the_disk_cache_has_an_off_switch(config, text):
    assert settings.load({"disk": text}).disk == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("memory", size) for size in ("8", "0", "-1G", "1,5GiB", "8GiBs", "9" * 400 + "G", "")),
        *(("idle", seconds) for seconds in ("-1", "nan", "soon")),
        ("port", "65536"),
        ("context", "1"),
        ("kv", "q4"),
        ("device", "gpu"),
        ("host", "localhost/v1"),
        ("upstream", "example.com"),
    ],
)
def test_a_bad_value_names_its_flag_or_variable(config, monkeypatch, name, text):
    with pytest.raises(SettingError, match=f"^--{name} must be"):
        settings.load({name: text})
    if text:
        monkeypatch.setenv(f"MAG_{name.upper()}", text)
        with pytest.raises(SettingError, match=f"^MAG_{name.upper()} must be"):
            settings.load()


def test_a_bad_key_is_not_echoed(config):
    with pytest.raises(SettingError) as failure:
        settings.load({"api_key": "top secret"})
    assert "secret" not in str(failure.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_as_windows_saves_it(config, encoding):
    text = '# größer\r\nAPI-Key = "k"\r\nallowed_hosts = ["a", "b"]\rport =\xa0"7"\r\n'
    config.write_bytes(text.encode(encoding))
    assert settings.load() == Settings(api_key="k", allowed_hosts=("a", "b"), port=7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"memory = 8GiB", "line 1.*need quotes"),
        (b"memroy = '8GiB'", "did you mean memory"),
        (b"[server]\nport = 1", r"top level, not under \[server\]"),
        (b"version = 2", "has version 2"),
        (b"port = [1]", "port must be a single value"),
        (b"port = true", "port must be a whole number"),
        (b"api_key = 'a'\napi-key = 'b'", "api_key twice"),
        (b"# gr\xf6\xdfer", "not UTF-8"),
        ("memory = “8GiB”".encode(), "line 1.*left double quotation mark"),
        ("idle = 1\n\ufeffport = 1".encode(), r"line 2.*U\+FEFF"),
        (b"port = 1\n" + "idle = 1".encode("utf-16-le"), "save it as UTF-8"),  # PowerShell's >>
        (rb'store = "C:\Users\me"', "single quotes"),
        (rb'store = "D:\models"', "single quotes"),
        (b"port = 1\n\x1a", "line 2.*control character"),
        (b"port =", "end of document.*each line"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(config, content, cause):
    config.write_bytes(content)
    with pytest.raises(SettingError, match=f"config.toml.*{cause}"):
        settings.load()
