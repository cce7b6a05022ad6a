"""Ray's worker processes as forks of one that has imported torch and transformers, which would take each some seconds.

This file is run as a script, in two roles. The server imports, and then forks for each connection. Ray starts the
client in place of Python: it hands over its arguments, environment and streams, and lasts as long as its fork.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

_STREAMS = (0, 1, 2)
_PRELOADED = ("raytrain.commands.train", "transformers.modeling_utils", "transformers.models.auto.modeling_auto")


def _client(address: str, *arguments: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            socket.send_fds(connection, [b"."], _STREAMS)
            connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
            connection.recv(1)
        except ConnectionError:  # The server was killed. Ray would try again without end, and without a word.
            os.execv(sys.executable, [sys.executable, *arguments])


def _server(descriptor: str, path: str, *tasks: str) -> None:
    sys.path[:] = json.loads(path)
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(module)
    for task in tasks:
        importlib.import_module("raytrain.tasks.registry").import_built_in(task)
    gc.freeze()  # The collector would write to every page that the forks share.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that none needs waiting for.
    with socket.socket(fileno=int(descriptor)) as listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:  # The driver holds that pipe's end.
            connection, _ = listener.accept()
            if not os.fork():
                break
            connection.close()
        else:
            os._exit(0)
    _become_worker(connection)


def _become_worker(connection: socket.socket) -> None:
    os.setsid()  # When a worker ends, Ray kills its process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, len(_STREAMS))
    for given, own in zip(streams, _STREAMS, strict=True):
        os.dup2(given, own)
        os.close(given)
    sys.argv, variables, folder = json.loads(connection.makefile().readline())
    os.environ.pop("OMP_NUM_THREADS")
    os.environ.update(variables)
    os.chdir(folder)
    importlib.import_module("numpy.random").seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    (_server if sys.argv[1] == "server" else _client)(*sys.argv[2:])
