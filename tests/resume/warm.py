"""Runs checks in a process that has torch loaded, and that forks each job instead of starting a new interpreter.

A check starts about five jobs, and each would spend seconds on imports. All else is real: the probe, the files, the
kills. test_cli.py covers the real start-up.
"""

import atexit
import gc
import importlib
import json
import os
import random
import runpy
import subprocess
import sys
import threading
import traceback
import types

from tests.support import ROOT


class Warm:
    def __init__(self, *modules):
        command = [sys.executable, "-m", "tests.resume.warm", *modules]
        self._server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, check, script, *arguments, **options):
        """The report as JSON has it. `script` gets `{out}` as its first argument."""
        command = [sys.executable, str(script), "{out}", *map(str, arguments)]
        print(
            json.dumps([check, command, {"timeout": 300, **options}], default=str), file=self._server.stdin, flush=True
        )
        answer = json.loads(self._server.stdout.readline())
        assert "crash" not in answer, answer["crash"]
        assert not answer.pop("leaks"), "a child or a descriptor was left"  # `no_leaks` finds orphans
        return answer

    def close(self):
        self._server.communicate()


class _Fork:
    """As much of Popen as launch.tree uses."""

    def __init__(self, command, *, env, stdout, **_):
        self.returncode = None
        self.pid = os.fork()
        if not self.pid:
            os._exit(_become(command, env, stdout.fileno()))

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self):
        return self.poll(0)


def _become(command, env, log):
    os.setsid()
    atexit._clear()
    for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), log, log]):
        os.dup2(source, target)
    os.closerange(3, 1024)
    os.environ.clear()
    os.environ.update(env)
    # A new interpreter would start with seeds of its own.
    sys.modules["torch"].seed()
    sys.modules["numpy.random"].seed()
    random.seed()
    sys.argv = command[1:]
    sys.path.insert(0, os.path.dirname(command[1]))
    status = 0
    try:
        runpy.run_path(
            os.path.join(env["PYTHONPATH"].split(os.pathsep)[0], "sitecustomize.py"), run_name="sitecustomize"
        )
        runpy.run_path(command[1], run_name="__main__")
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return status


def _popen(command, **options):
    forkable = command[0] == sys.executable and command[1].endswith(".py")
    return (_Fork if forkable else subprocess.Popen)(command, **options)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print as they load

    import psutil

    import samerun
    from samerun.launch import tree

    for module in ("numpy.random", "torch", "torch._dynamo", "samerun.checks.repeat", *sys.argv[1:]):
        importlib.import_module(module)
    tree.subprocess = types.SimpleNamespace(Popen=_popen, PIPE=subprocess.PIPE, DEVNULL=subprocess.DEVNULL)
    gc.freeze()
    own = psutil.Process()
    for line in iter(sys.stdin.readline, ""):
        check, command, options = json.loads(line)
        descriptors = own.num_fds()
        try:
            answer = getattr(samerun, check)(command, **options).to_dict()
            answer["leaks"] = bool(own.children(recursive=True)) or own.num_fds() > descriptors
        except Exception:
            answer = {"crash": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
        del answer  # the next job would have it among its variables


if __name__ == "__main__":
    _serve()
