"""A kernel is traced again when, and only when, something that it read from Python has changed."""

import array
import collections
import contextvars
import dataclasses
import decimal
import enum
import fractions
import functools
import hashlib
import itertools
import linecache
import logging
import math
import os
import pathlib
import random
import re
import subprocess
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise.frontend.tracer import guards

SCALE = 2


def result(machine, kernel, *arguments):
    out = np.zeros(1, np.float32)
    machine.run(kernel[1, 1], out, *arguments)
    return out[0]


def storing(read):
    @lw.kernel
    def store(out):
        out[0] = read()

    return store


def test_a_global_changes(machine, monkeypatch):
    @lw.kernel
    def store(out):
        out[0] = SCALE

    assert result(machine, store) == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result(machine, store) == 3
    monkeypatch.delitem(globals(), "SCALE")
    with pytest.raises(lw.CompileError, match="SCALE is not defined"):
        result(machine, store)


def test_the_languages_own_objects_cost_a_launch_nothing(monkeypatch):
    def rank():
        return lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x + lw.grid_dim.x + lw.block.rank + lw.warp.size

    monkeypatch.setattr(guards, "is_same", None)
    assert guards.guard(rank, {})()


def gain_of(module):
    return module.GAIN[0]


@pytest.mark.parametrize(
    ("module", "read"),
    [
        (np, lambda: np.GAIN[0]),
        (np.linalg, lambda: np.linalg.GAIN[0]),
        (math, lambda: math.GAIN[0]),
        (lw, lambda: lw.GAIN[0]),
        (np, lambda: gain_of(np)),
        (lw, lambda: gain_of(lw)),
        (np, lambda: getattr(np, "gain".upper())[0]),
    ],
)
def test_an_attribute_set_on_a_librarys_module(machine, monkeypatch, module, read):
    store = storing(read)
    for gain in (2, 3):
        monkeypatch.setattr(module, "GAIN", [gain], raising=False)
        assert result(machine, store) == gain
    module.GAIN[0] = 4
    assert result(machine, store) == 4


def test_a_global_comes_to_hide_a_builtin(machine, monkeypatch):
    @lw.kernel
    def store(out):
        out[0] = pow(2, 3)

    assert result(machine, store) == 8
    monkeypatch.setitem(globals(), "pow", lambda a, b: a + b)
    assert result(machine, store) == 5


def test_a_closure_value_changes_to_one_that_is_equal_but_not_the_same(machine):
    @lw.kernel
    def store(out):
        out[0] = lw.copysign(2 if isinstance(value, bool) else 1, value)

    found = []
    for value in (0.0, -0.0, False):
        found.append(result(machine, store))
    assert found == [1, -1, 2]


def test_an_aliased_helper_and_what_it_reads_change(machine, monkeypatch):
    @lw.device
    def scaled(v):
        return v * SCALE

    @lw.device
    def shifted(v):
        return v + SCALE

    @lw.kernel
    def store(out):
        out[0] = activation(10)

    activation = scaled
    assert result(machine, store) == 20
    activation = shifted
    assert result(machine, store) == 12
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert result(machine, store) == 15


def attribute_path():
    config = types.SimpleNamespace(tile=types.SimpleNamespace(rows=1))
    return lambda: config.tile.rows, lambda: setattr(config.tile, "rows", 2)


def middle_of_an_attribute_path():
    config = types.SimpleNamespace(tile=types.SimpleNamespace(rows=1))
    return lambda: config.tile.rows, lambda: setattr(config, "tile", types.SimpleNamespace(rows=2))


def module_that_is_passed_around():
    module = types.ModuleType("settings")
    module.rows = 1
    return lambda: vars(module)["rows"], lambda: setattr(module, "rows", 2)


def nested_container():
    table = ({"rows": [1]},)
    return lambda: table[0]["rows"][-1], lambda: table[0]["rows"].append(2)


def empty_container():
    queue = collections.deque()
    return lambda: len(queue) + 1, lambda: queue.append(0)


def numpy_array():
    table = np.ones(3)
    return lambda: table[1], lambda: table.fill(2)


def class_attribute_behind_a_property():
    class Base:
        rows = 1.0

    class Config(Base):
        @property
        def total(self):
            return self.rows * 1.0

    config = Config()
    return lambda: config.total, lambda: setattr(Base, "rows", 2.0)


def slot_behind_a_method():
    class Config:
        __slots__ = ("__rows",)

        def get(self):
            return self.__rows

        def set(self, rows):
            self.__rows = rows

    config = Config()
    config.set(1)
    return config.get, lambda: config.set(2)


def default_argument():
    rows = [1]
    return lambda sizes=rows: sizes[0], lambda: rows.insert(0, 2)


def argument_of_a_partial():
    rows = [1]
    return functools.partial(sum, rows), lambda: rows.append(1)


def new_defaults():
    def rows(n=1):
        return n

    return rows, lambda: setattr(rows, "__defaults__", (2,))


def new_defaults_of_a_helper():
    def rows(*, n=1):
        return n

    return lw.device(rows), lambda: setattr(rows, "__kwdefaults__", {"n": 2})


def new_code():
    def rows():
        return 1

    def edited():
        return 2

    return rows, lambda: setattr(rows, "__code__", edited.__code__)


def new_code_of_a_helper():
    rows, change = new_code()
    return lw.device(rows), change


def _first_of(table, read=lambda table: table[0]):
    return lambda: read(table), lambda: table.__setitem__(0, 2)


def standard_array():
    return _first_of(array.array("f", [1]))


def host_tensor():
    return _first_of(torch.ones(2, dtype=torch.bfloat16), lambda table: float(table[0]))


def user_dict():
    return _first_of(collections.UserDict({0: 1}))


def _through(view):
    table = {"rows": 1}
    seen = view(table)
    return lambda: max(seen.values() if hasattr(seen, "values") else seen), lambda: table.update(rows=2)


def mapping_proxy():
    return _through(types.MappingProxyType)


def values_of_a_dict():
    return _through(dict.values)


def context_variable():
    rows = contextvars.ContextVar("rows", default=1)
    return rows.get, lambda: rows.set(2)


def thread_local():
    own = threading.local()
    own.rows = 1
    return lambda: vars(own)["rows"], lambda: setattr(own, "rows", 2)


def weak_reference():
    config = collections.UserList([1])
    reference = weakref.ref(config)
    return lambda: reference()[0], lambda: config.insert(0, 2)


def list_in_an_object_array():
    table = np.empty(1, object)
    table[0] = [1]
    return lambda: table[0][0], lambda: table[0].insert(0, 2)


def module_that_a_helper_imports():
    module = sys.modules["lanewise_test_settings"] = types.ModuleType("lanewise_test_settings")
    module.rows = 1

    def rows():
        import lanewise_test_settings

        return lanewise_test_settings.rows

    return rows, lambda: setattr(module, "rows", 2)


def _gains_an_attribute(x):
    return functools.partial(lambda x: getattr(x, "rows", 1), x), lambda: setattr(x, "rows", 2)


def new_attribute_of_a_module():
    module = types.ModuleType("settings")
    module.os = os  # which nothing reads
    return _gains_an_attribute(module)


def new_attribute_of_a_function():
    return _gains_an_attribute(lambda: None)


def new_attribute_of_a_dict():
    return _gains_an_attribute(type("Table", (dict,), {})())


def factory_of_a_defaultdict():
    table = collections.defaultdict(lambda: 1)
    return lambda: table.copy()["rows"], lambda: setattr(table, "default_factory", lambda: 2)


def setting_of_a_library():
    def change():
        sys.lanewise_test_rows = 2

    sys.lanewise_test_rows = 1
    return lambda: sys.lanewise_test_rows, change


def shape_of_a_tensor_that_cannot_be_read():
    table = torch.empty(1, device="meta")
    return lambda: table.shape[0], lambda: table.resize_(2)


@pytest.mark.parametrize(
    "make",
    [
        new_defaults,
        new_defaults_of_a_helper,
        new_code,
        new_code_of_a_helper,
        standard_array,
        host_tensor,
        user_dict,
        mapping_proxy,
        values_of_a_dict,
        context_variable,
        thread_local,
        weak_reference,
        list_in_an_object_array,
        module_that_a_helper_imports,
        new_attribute_of_a_module,
        new_attribute_of_a_function,
        new_attribute_of_a_dict,
        factory_of_a_defaultdict,
        setting_of_a_library,
        shape_of_a_tensor_that_cannot_be_read,
        attribute_path,
        middle_of_an_attribute_path,
        module_that_is_passed_around,
        nested_container,
        empty_container,
        numpy_array,
        class_attribute_behind_a_property,
        slot_behind_a_method,
        default_argument,
        argument_of_a_partial,
    ],
)
def test_an_object_changes(machine, make):
    read, change = make()
    store = storing(read)
    assert result(machine, store) == 1
    change()
    assert result(machine, store) == 2


def test_an_object_passed_as_a_constant_changes(machine):
    @lw.kernel
    def store(out, config: lw.Const):
        out[0] = config.rows

    config = types.SimpleNamespace(rows=1)
    assert result(machine, store, config) == 1
    config.rows = 2
    assert result(machine, store, config) == 2


@lw.kernel
def apply(out, value: lw.Const, read: lw.Const):
    out[0] = read(value)


@dataclasses.dataclass
class Quantiser:
    width: int
    bits: dataclasses.InitVar[int]

    def __post_init__(self, bits):
        self.top = bits


class Named(Quantiser):
    def __init__(self, top):
        self.width, self.top = 0, top


def _with_top(x, top):
    x.top = top
    return x


class Table(dict):
    pass


class Pair(collections.namedtuple("Pair", "a b")):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda top: Quantiser(128, top),
        lambda top: _with_top(Quantiser(128, 0), top),
        Named,
        lambda top: _with_top(Table(), top),
        lambda top: _with_top(Pair(0, 0), top),
        lambda top: collections.defaultdict({1: lambda: 1, 2: lambda: 2}[top]),
    ],
)
def test_constants_that_python_calls_equal_get_their_own_code(machine, make):
    def read(x):
        return x.default_factory() if isinstance(x, collections.defaultdict) else x.top

    assert [result(machine, apply, make(top), read) for top in (1, 2, 1)] == [1, 2, 1]


def test_a_constant_may_hold_itself(machine):
    config = Quantiser(0, 3)
    config.parent = [config, config]
    assert result(machine, apply, config, lambda config: config.parent[1].top) == 3


def test_a_host_tensor_as_a_constant_changes(machine):
    table, read = torch.tensor([1.0]), lambda table: float(table[0])
    assert result(machine, apply, table, read) == 1
    table[0] = 2
    assert result(machine, apply, table, read) == 2


def test_a_type_in_an_annotation_changes(machine, monkeypatch):
    @lw.kernel
    def store(out):
        total: ACCUMULATOR = 0
        out[0] = total.dtype.bits

    assert result(machine, store) == 32
    monkeypatch.setitem(globals(), "ACCUMULATOR", lw.f64)
    assert result(machine, store) == 64


ACCUMULATOR = lw.f32
ELSEWHERE = torch.ones(1, device="meta")
HASH, PAIRS = hashlib.sha256(), itertools.product((1, 2), (3, 4))
HOLDER = types.SimpleNamespace(table=ELSEWHERE)


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda: len(ELSEWHERE), "ELSEWHERE is or holds a Tensor"),
        (lambda: (lambda x: len(x.table))(HOLDER), "table is or holds a Tensor"),
        (lambda: len(vars(HOLDER)), "whose state cannot be watched"),
        (lambda: HASH.digest()[0], "HASH.digest is or holds a HASH"),
        (lambda: next(PAIRS)[0], "PAIRS is or holds a product"),
        (lambda: globals()["SCALE"], "builtins.globals"),
        (lambda: len(os.environ), "os._Environ"),
        (lambda: os.getenv("LANEWISE_TEST_ROWS") is None, "os.getenv"),
        (lambda: time.time() > 0, "time.time"),
        (lambda: pathlib.Path().exists(), "pathlib"),
        (lambda: np.get_printoptions()["precision"], "get_printoptions"),
        (lambda: decimal.getcontext().prec, "decimal.getcontext"),
        (lambda: torch.get_default_dtype().itemsize, "torch.get_default_dtype"),
    ],
)
def test_what_cannot_be_watched_is_refused_at_the_line_that_reads_it(read, words):
    with pytest.raises(lw.CompileError, match=re.escape(words)) as caught:
        storing(read)[1, 1](np.zeros(1, np.float32))
    assert (caught.value.file, caught.value.line) == (__file__, read.__code__.co_firstlineno)
    assert "lw.Const" in caught.value.fix


@pytest.mark.parametrize(
    ("read", "file"),
    [
        (np.load, "table.npy"),
        (np.lib.format.open_memmap, "table.npy"),
        (np.fromfile, "table.npy"),
        (np.memmap, "table.npy"),
        (np.loadtxt, "table.txt"),
        (np.genfromtxt, "table.txt"),
    ],
)
def test_numpy_may_not_read_a_file(read, file, tmp_path):
    np.save(tmp_path / "table.npy", np.ones(2))
    np.savetxt(tmp_path / "table.txt", np.ones(2))
    path = str(tmp_path / file)
    with pytest.raises(lw.CompileError, match=read.__name__) as caught:
        storing(lambda: len(read(path)))[1, 1](np.zeros(1, np.float32))
    assert "lw.Const" in caught.value.fix


def test_a_constant_that_cannot_be_watched_is_refused_at_the_line_that_reads_it():
    with pytest.raises(lw.CompileError, match="value is or holds a Tensor") as caught:
        apply[1, 1](np.zeros(1, np.float32), ELSEWHERE, len)
    assert "read(value)" in linecache.getline(caught.value.file, caught.value.line)


def test_a_list_of_arrays_is_not_sent_to_const():
    with pytest.raises(TypeError, match="is a list of arrays: pass a tuple"):
        storing(lambda: 0)[1, 1]([np.zeros(1), np.zeros(1)])


class Mode(enum.IntEnum):
    FAST = 2


@dataclasses.dataclass
class Job:
    rows: int = 2
    folder: pathlib.Path = pathlib.Path("results")
    started: float = dataclasses.field(default_factory=time.time)
    table: object = ELSEWHERE

    def twice(self):
        return 2 * self.rows

    def save(self):
        self.folder.write_text(os.getlogin() + str(self.table))


JOB, DIGITS, HALF = Job(), re.compile(r"\d"), fractions.Fraction(1, 2)


@pytest.mark.parametrize(
    "read",
    [
        lambda: JOB.twice() // 2,
        lambda: Mode.FAST.value * (Mode(2) is Mode.FAST),
        lambda: logging.getLogger(__name__).debug("compiling") or 2,
        lambda: sys.stderr.write("") + 2,
        lambda: functools.reduce(max, np.arange(3).tolist()) * math.floor(1 + sys.float_info.epsilon),
        lambda: len(np.random.default_rng(0).permutation(2)) * random.Random(0).choice([1]),
        lambda: torch.finfo(torch.float16).bits // 8,
        lambda: int(DIGITS.search("a1")[0]) / float(HALF),
        functools.cache(lambda: SCALE),
    ],
)
def test_ordinary_things_are_read_and_traced_once(read):
    store, out = storing(read), np.zeros(1, np.float32)
    for _ in range(2):
        store[1, 1](out)
    assert out[0] == 2
    assert [len(specializations) for specializations in store._specializations._known.values()] == [1]


def _run(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, folder / "main.py"], env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_module_with_the_name_of_a_standard_one_is_watched(tmp_path):
    kernels = "import lanewise as lw\nGAIN = 1\n@lw.kernel\ndef k(y): y[0] = GAIN\n"
    main = "import numpy as np, statistics as s\ny = np.zeros(1)\ns.k[1, 1](y)\ns.GAIN = 2\ns.k[1, 1](y)\nprint(y)\n"
    assert _run(tmp_path, {"statistics.py": kernels, "main.py": main}) == "[2.]\n"


FACTORY = (
    "import lanewise as lw\ndef make():\n    @lw.kernel\n    def k(y):\n        y[0] = lw.i32(3) + 1\n    return k\n"
)
EDITOR = """
import pathlib, numpy as np, lanewise as lw, factory
file, y = pathlib.Path(factory.__file__), np.zeros(1)
text = file.read_text()
for edited in ("# moved\\n\\n" + text, text.replace("3", "777"), text.replace(" + ", "  - "), text + "(", ""):
    file.write_text(edited)
    try:
        factory.make()[1, 1](y)
        print(y)
    except lw.CompileError as error:
        print("has changed" in error.message)
"""


def test_a_factory_never_compiles_a_later_edit_of_its_file(tmp_path):
    assert _run(tmp_path, {"factory.py": FACTORY, "main.py": EDITOR}).split() == ["[4.]", *["True"] * 4]


def test_nothing_is_traced_again_for_a_change_that_was_not_read(machine):
    config, traces = types.SimpleNamespace(rows=1, columns=1), []

    @lw.kernel
    def store(out):
        traces.append(None)
        out[0] = config.rows

    assert result(machine, store) == 1
    config.columns = 2
    assert result(machine, store) == 1
    assert len(traces) == 1


def test_too_many_objects_to_watch_are_refused():
    table = [[i] for i in range(20_000)]
    with pytest.raises(lw.CompileError, match=r"(?s)too many to watch.*lw\.Const"):
        storing(lambda: table[5][0])[1, 1](np.zeros(1, np.float32))


SCRIPT = """
import sys
import numpy as np
import lanewise as lw
import machines

SCALE, SHIFT, activation = int(sys.argv[2]), int(sys.argv[3]), eval(sys.argv[4])

def make(shift):
    @lw.kernel
    def store(out):
        out[0] = activation(out[0] * SCALE, shift)
    return store

out = np.full(1, 10, np.int32)
launch = make(SHIFT)[1, 1]
getattr(machines, sys.argv[1])().run(launch, out)
print(out[0], launch.compile(out).binary.hex())
"""


def test_changes_between_processes_that_share_a_cache(machine, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"LANEWISE_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    def run(*arguments):
        command = [sys.executable, script, type(machine).__name__, *arguments]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.split()

    settings = [("2", "5", "lw.maximum"), ("3", "5", "lw.maximum"), ("3", "40", "lw.maximum"), ("3", "40", "lw.cdiv")]
    results, binaries = zip(*(run(*setting) for setting in settings), strict=True)
    assert results == ("20", "30", "40", "1")
    assert len(set(binaries)) == len(settings)
