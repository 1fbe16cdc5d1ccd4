"""`ext.copies` as a third party would use it, without Django."""

import pytest

from seawall import Cache, ConfigError
from seawall.errors import Refused
from seawall.ext import process_of
from seawall.ext.copies import InvalidatingScript, LocalCopies, LocalCopy
from seawall.ext.redis import pack
from seawall.ext.toolkit import ABSENT
from verify.servers.rigs import eventually

LUA = """
if ARGV[1] == 'same' then return 'unchanged' end
redis.call('SET', KEYS[1], ARGV[1])
invalidate()
if ARGV[1] == 'fail' then redis.call('HGET', KEYS[1], 'no hash') end
"""


class Setting:
    def __init__(self, cache, script):
        self.cache, self.script, self.key = cache, script, cache.key("setting").encode()
        self.copies = LocalCopies(cache, "settings")

    def read(self):
        process = process_of(self.cache)
        yield from self.copies.renew(["k"])
        since = process.moment()
        value = yield from process.redis.call(self.key, pack(("GET", self.key)))
        return [LocalCopy("k", "setting", value, 10, since.time + 60)], since

    def hold(self):
        run = process_of(self.cache).run

        def is_held():
            self.copies.add(*run(self.read()))
            run(self.copies.renew(["k"]))
            return self.copies.get("k") is not ABSENT

        eventually(is_held)

    def write(self, value):
        process = process_of(self.cache)

        def send(script):
            return process.redis.call(self.key, script((self.key,), value))

        return process.run(self.copies.invalidate_through(self.script, ["setting"], send))


@pytest.fixture
def styled():
    return lambda cache: cache


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "set.lua").write_text(LUA)
    return InvalidatingScript(path)


def test_a_script_voids_the_copies_only_if_it_says_so(shared_rig, connect, script):
    writer, reader = (Setting(connect(shared_rig("single")), script) for _ in range(2))
    writer.write("a")
    reader.hold()
    assert (writer.write("same"), reader.copies.get("k")) == (b"unchanged", b"a")
    assert (writer.write("b"), reader.copies.get("k")) == (None, ABSENT)
    reader.hold()
    with pytest.raises(Refused, match="WRONGTYPE"):
        writer.write("fail")
    eventually(lambda: reader.copies.get("k") is ABSENT)


def test_what_was_read_before_a_close_is_not_kept(shared_rig, connect, script):
    setting = Setting(connect(shared_rig("single")), script)
    setting.write("a")
    old = process_of(setting.cache).run(setting.read())
    setting.cache.close()
    setting.write("b")
    setting.hold()
    setting.copies.add(*old)
    assert setting.copies.get("k") == b"b"


def test_one_step_needs_one_primary(shared_rig, connect, script):
    with Cache("memory://", namespace="test") as alone:
        for cache in (alone, connect(shared_rig("cluster"))):
            with pytest.raises(ConfigError, match="one Redis primary"):
                Setting(cache, script).write("a")
