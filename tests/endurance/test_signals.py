"""Any signal interrupts a call on a socket with a timeout. Stopping the server does so in every thread."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from server.test_remote import config as remote_config
from support.command import printed
from support.files import Scratch
from support.server import Server, one_user

pytestmark = one_user


@contextmanager
def interrupted(server: Server) -> Iterator[None]:
    done = threading.Event()

    def interrupt() -> None:
        while not done.wait(0.003):
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(0.0005)
            server.process.send_signal(signal.SIGCONT)

    with ThreadPoolExecutor(1) as thread:
        interrupting = thread.submit(interrupt)
        try:
            yield
        finally:
            done.set()
    interrupting.result()


@pytest.mark.parametrize("way", ["native", "landlock", "warm", "remote"])
def test_signals_to_the_server_fail_no_run(own_server, shutfast, scratch, way):
    with Server(shutfast, Scratch(scratch.folder("far"), scratch.owner)) as far:
        config = f'backend = "{way}"\npython.warm = false'
        if way == "warm":
            config = 'python.preload = ["json"]'
        if way == "remote":
            config = remote_config(scratch, far.start().client())
        api = own_server.start(f"{config}\nserver.pool = 0").client()
        box = api.sandbox()
        printed(box.python("count = 0"))
        with interrupted(own_server):
            for number in range(1, 11):
                result = api.fresh.python(f"print({number})")
                assert (printed(result), result["enforcement"]["warm"]) == (str(number), way == "warm")
                assert printed(box.python("count += 1; print(count)")) == str(number)
