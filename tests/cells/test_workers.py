"""`multiprocessing` over a cell's own functions, classes and variables."""

import pytest

from support.command import printed
from support.server import one_user
from support.users import USERS

DEFINITIONS = """
import abc, collections, dataclasses, enum, functools, multiprocessing, os, typing, xml.dom.minidom
from concurrent.futures import ProcessPoolExecutor

T = typing.TypeVar("T")
Pair = collections.namedtuple("Pair", "a b")
class Span(typing.NamedTuple):
    start: int
    end: int = 9
class Colour(enum.Enum):
    RED = 1
    BLUE = 2
    def shout(self): return self.name + "!"
class Shape(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def area(self): ...
    def describe(self): return type(self).__name__
@dataclasses.dataclass(frozen=True)
class Square(Shape[int]):
    side: int
    tags: tuple = dataclasses.field(default_factory=tuple)
    def area(self): return self.side ** 2 * SCALE
    def describe(self): return super().describe().lower()
    @property
    def double(self): return self.of(self.side * 2)
    @classmethod
    def of(cls, side): return cls(side)
class Slim:
    __slots__ = ("n",)
class Mine(Exception): pass

SCALE = 10
LARGE = list(range(100_000))
BY_SQUARE = {Square(1): Colour.BLUE}
unsendable = (n for n in ())
shared = None

@functools.lru_cache(maxsize=None)
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
def adder(n): return lambda m: n + m
def set_shared(value):
    global shared
    shared = value
def fail(n): raise Mine(n)
def work(square):
    if square is None:
        return unsendable
    slim = Slim()
    slim.n = Span(1).end
    return (
        square.double, square.area(), square.describe(), dataclasses.asdict(square),
        Pair(fibonacci(10), slim.n), BY_SQUARE[Square(1)], Colour(1).shout(), LARGE[-1], shared,
        xml.dom.minidom.parseString("<a/>").toxml(),
    )
EXPECTED = (
    Square(4), 40, "square", {"side": 2, "tags": ()}, Pair(55, 9),
    Colour.BLUE, "RED!", 99_999, "set", '<?xml version="1.0" ?><a/>',
)
"""

POOL = """
with context.Pool(2, set_shared, ["set"]) as pool:
    assert pool.map(work, [Square(2)] * 4, 1) == [EXPECTED] * 4
    def later(n): return n + SCALE
    assert pool.map(later, [1]) == [11]
    assert pool.map(adder(1), [1]) == [2]
    assert pool.apply(Square(3).area) == 90
    try:
        pool.map(fail, [1])
    except Mine as error:
        print("caught", error)
"""

EXECUTOR = """
with ProcessPoolExecutor(1, context, set_shared, ["set"]) as executor:
    assert executor.submit(work, Square(2)).result() == EXPECTED
    executor.submit(print, "from a worker").result()
"""

PROCESS = """
queue = context.Queue()
class Worker(context.Process):
    def run(self): queue.put((Square(SCALE), os.environ["WORD"]))
SCALE = 5
worker = Worker()
worker.start()
print(queue.get())
worker.join()
"""


@pytest.fixture(params=["system", "3.14"])
def cells(request, server_of):
    api = server_of(USERS[0]).client() if request.param == "system" else request.getfixturevalue("new_api")
    box = api.sandbox()
    yield box
    box.call("DELETE")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_run_a_cells_definitions(cells, method):
    printed(cells.python(f"{DEFINITIONS}\ncontext = multiprocessing.get_context('{method}')"))
    assert printed(cells.python(POOL)) == "caught 1"
    assert printed(cells.python(EXECUTOR)) == "from a worker"
    assert printed(cells.python(PROCESS, env={"WORD": "a"})) == "(Square(side=5, tags=()), 'a')"
    assert printed(cells.sh("find /tmp -name '*.pickle'")) == ""


def test_a_variable_that_cannot_be_sent_is_named(notebook):
    cell = """
        import multiprocessing
        numbers = (n for n in range(3))
        def first(_): return list(numbers)
        with multiprocessing.Pool(1) as pool:
            pool.map(first, [1])
    """
    assert "the variable `numbers` could not be sent" in notebook.python(cell)["stderr"]


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_joblib(notebook, backend):
    cell = f"""
        from joblib import Parallel, delayed
        offset = 10
        def shifted(n): return n + offset
        print(Parallel(2, "{backend}")(delayed(shifted)(n) for n in range(3)))
    """
    assert printed(notebook.python(cell)) == "[10, 11, 12]"


def test_one_worker_can_send_a_cells_class_to_another(notebook):
    cell = """
        import multiprocessing
        class Item: n = 42
        def produce(queue): queue.put(Item())
        def consume(queue): print(queue.get().n)
        queue = multiprocessing.Queue()
        workers = [multiprocessing.Process(target=job, args=[queue]) for job in (produce, consume)]
        for worker in workers: worker.start()
        for worker in workers: worker.join()
    """
    assert printed(notebook.python(cell)) == "42"


def test_workers_do_not_share_a_random_sequence(notebook):
    cell = """
        import multiprocessing
        from random import random
        def draw(): print(random())
        for _ in range(2):
            worker = multiprocessing.Process(target=draw)
            worker.start()
            worker.join()
    """
    assert len(set(printed(notebook.python(cell)).split())) == 2


@one_user
def test_a_warm_interpreter_adapts_what_was_preloaded(own_server, new_python):
    config = f'python = {{ interpreter = "{new_python}", preload = ["multiprocessing.pool"] }}'
    cell = "from multiprocessing import Pool\ndef double(n): return 2 * n\nprint(Pool(1).map(double, [21]))"
    result = own_server.start(config).client().sandbox().python(cell)
    assert (printed(result), result["enforcement"]["warm"]) == ("[42]", True)
