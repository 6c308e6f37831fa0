import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from fake_tensorrt import FakeTensorRT

from ptrt.runtime.backends.cuda.engines import keys
from ptrt.runtime.backends.cuda.engines.keys import Profile, Target, engine_name
from ptrt.runtime.bundle.graphs import FP16, FP32, QDQ, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core import cache
from ptrt.runtime.core.cache import EngineCache
from ptrt.runtime.core.errors import BundleError, OutputError
from ptrt.runtime.core.tasks import Task

pytestmark = pytest.mark.plain_install

GRAPH = Graph(Task(("t1",), "t2"), FP16)

# Its build lasts until a line arrives on stdin.
BUILDER = """
import sys
from pathlib import Path
from fake_tensorrt import FakeTensorRT
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.backends.cuda.engines.keys import Target
from ptrt.runtime.backends.cuda.engines.store import EngineStore

def notify(message):
    print(message, flush=True)
    if message.startswith("Building"):
        input()

trt, bundle = FakeTensorRT(None), Bundle()
store = EngineStore(trt.library, Target("sm_80"), bundle, 16, Path(sys.argv[1]), notify)
store.build(Graph(bundle.network.tasks[0], "fp16"))
print(len(trt.builds))
"""


def name(graph=GRAPH, arch="sm_80", device="A100", batch=16, changed=None, **library):
    bundle = Bundle()
    if changed:
        bundle.manifest["files"][changed] = "0" * 64
    profile = Profile.of(bundle.network, graph, batch)
    return engine_name(FakeTensorRT(None, **library).library, Target(arch, device), bundle, graph, profile)


def test_the_key_changes_with_all_that_an_engine_depends_on(monkeypatch):
    names = [
        name(),
        name(changed=GRAPH.file),
        name(changed="float.tensors"),
        name(GRAPH._replace(kind=FP32)),
        name(GRAPH._replace(noisy=True)),
        name(changed=GRAPH.table),
        name(GRAPH._replace(task=Task(("t2", "t1"), "flair"))),
        name(GRAPH._replace(kind=QDQ)),
        name(Graph(Task(("t2",), "flair"), QDQ)),
        name(batch=32),
        name(arch="sm_87"),
        name(device="A30"),
        name(version="10.3.1"),
        name(rtx=True),
    ]
    monkeypatch.setattr(keys.platform, "machine", lambda: "another")
    names.append(name())
    monkeypatch.setattr(keys, "BUILDER_REVISION", 0)
    names.append(name())
    assert len({one.split(".")[-2] for one in names}) == len(names)


def test_the_key_ignores_the_rest():
    assert name(changed="probe.npz") == name(GRAPH._replace(task=Task(("t2",), "flair"))) == name()
    assert name(rtx=True, device=None) == name(rtx=True, device="A30")


def test_a_graph_that_the_bundle_lacks_has_no_key():
    with pytest.raises(BundleError, match="has no T1->T1 model"):
        name(GRAPH._replace(task=Task(("t1",), "t1")))


def test_an_entry_under_another_name_is_damaged(tmp_path):
    engines = EngineCache(tmp_path, print)
    engines.write("a", b"plan").rename(tmp_path / "b")
    assert list(engines.entries("a")) == []
    assert list(engines.entries("b")) == [(tmp_path / "b", None)]


@pytest.fixture
def home(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tmp_path / "home"


def make_read_only(monkeypatch, root):
    """Permissions would not stop root, who runs the tests in a container."""
    can_write = cache._can_write
    monkeypatch.setattr(cache, "_can_write", lambda folder: not folder.is_relative_to(root) and can_write(folder))


def test_the_default_folder(home, monkeypatch):
    assert EngineCache(None, print).write("a", b"plan") == home / ".cache/ptrt/engines/a"
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "xdg"))
    assert EngineCache(None, print).write("a", b"plan") == home / "xdg/ptrt/engines/a"


def test_a_read_only_home_is_read_and_a_private_folder_written(home, monkeypatch):
    EngineCache(None, print).write("old", b"one")
    make_read_only(monkeypatch, home)
    folder = EngineCache(None, print).write("new", b"two").parent
    assert (folder, folder.stat().st_mode & 0o777) == (home.parent / f"tmp/ptrt-engines-{os.getuid()}", 0o700)
    assert [EngineCache(None, print).read(entry) for entry in ("old", "new")] == [b"one", b"two"]


def test_a_temporary_folder_that_others_can_write_is_not_trusted(home):
    home.touch()  # nothing can be made under a file
    EngineCache(None, print).write("a", b"plan").parent.chmod(0o777)
    engines = EngineCache(None, print)
    assert (engines.writable, engines.read("a")) == (None, None)


def test_a_named_read_only_folder_is_read_and_nothing_else_is_written(home, monkeypatch):
    EngineCache(home, print).write("a", b"plan")
    make_read_only(monkeypatch, home)
    engines = EngineCache(home, print)
    with engines.building("b"), pytest.raises(OutputError, match="cannot write there"):
        engines.write("b", b"plan")
    assert engines.read("a") == b"plan"
    assert [path.name for path in home.parent.glob("*/*")] == ["a"]


@pytest.mark.parametrize("first_is_killed", [False, True])
def test_two_processes_on_a_cold_cache_build_once(tmp_path, first_is_killed):
    def start():
        command, pipe = [sys.executable, "-c", BUILDER, tmp_path], subprocess.PIPE
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, text=True)

    with start() as first:
        assert first.stdout.readline().startswith("Building")
        with start() as second:
            waiting = second.stdout.readline()
            if first_is_killed:
                first.kill()
            else:
                assert first.communicate("\n")[0] == "1\n"
            assert waiting.startswith("Waiting for another process")
            assert second.communicate("\n")[0].split()[-1] == ("1" if first_is_killed else "0")
    (entry,) = tmp_path.glob("*.engine")
    assert b'"serial": 1' in EngineCache(tmp_path, print).read(entry.name)
