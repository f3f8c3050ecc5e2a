"""`devsafe sim` and `devsafe check` hand their signals and descriptors to the command."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.processes import environment
from tests.receivers import eventually

pytestmark = pytest.mark.timeout(120)

# Says which signal it gets, until SIGTERM.
LISTENER = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGTERM:
    print(int(number), flush=True)
sys.exit(50)
"""
LISTEN = [sys.executable, "-c", LISTENER]
NAMES = "HUP INT QUIT ABRT USR1 USR2 ALRM CONT URG XCPU VTALRM PROF WINCH IO PWR RTMIN RTMAX"


@pytest.fixture(params=["sim", "check --allow-empty"])
def devsafe(request):
    return [sys.executable, "-m", "devsafe", *request.param.split(), "--devices", "1", "--"]


@contextlib.contextmanager
def started(*command, env=None, **options):
    options = options or {"process_group": 0}
    env = environment(**(env or {}))
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def after(shell_line):
    return ["bash", "-c", f'{shell_line}; exec "$@"', "bash"]


def assert_passed_on(wrapper, number):
    wrapper.send_signal(number)
    assert wrapper.stdout.readline() == f"{int(number)}\n"


def assert_nothing_more(wrapper):
    wrapper.terminate()
    assert (wrapper.stdout.read(), wrapper.wait()) == ("", 50)


def test_every_signal_reaches_the_command_once(devsafe):
    with started(*devsafe, *LISTEN) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        for name in NAMES.split():
            assert_passed_on(wrapper, getattr(signal, f"SIG{name}"))
        assert_nothing_more(wrapper)


def test_a_suspended_job_stops_and_resumes_as_a_whole(devsafe):
    with started(*devsafe, "sh", "-c", "echo $$; exec sleep 100") as wrapper:
        job = [psutil.Process(wrapper.pid), psutil.Process(int(wrapper.stdout.readline()))]
        wrapper.send_signal(signal.SIGTSTP)
        assert eventually(lambda: all(process.status() == "stopped" for process in job))
        wrapper.send_signal(signal.SIGCONT)
        assert eventually(lambda: all(process.status() != "stopped" for process in job))
        wrapper.terminate()
        assert wrapper.wait() == 128 + signal.SIGTERM


def test_the_command_inherits_what_was_ignored_and_nothing_is_blocked(devsafe):
    program = """
import signal
print([signal.getsignal(getattr(signal, "SIG" + name)) == signal.SIG_IGN for name in "HUP INT USR1 TERM".split()])
print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
raise SystemExit(7)
"""
    with started(*after("trap '' HUP INT USR1 CHLD"), *devsafe, sys.executable, "-c", program) as wrapper:
        assert wrapper.stdout.read() == "[True, True, True, False]\nset()\n"
        assert wrapper.wait() == 7


def test_an_ignored_signal_reaches_a_command_that_asks_for_it(devsafe):
    with started(*after("trap '' USR1"), *devsafe, *LISTEN) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        assert_passed_on(wrapper, signal.SIGUSR1)
        assert_nothing_more(wrapper)


def test_a_key_is_heard_once_and_a_kill_gets_through_in_the_foreground(devsafe):
    keyboard, terminal = pty.openpty()
    # The first terminal that a session's leader opens becomes the session's own.
    attach = after(f"exec < {os.ttyname(terminal)}")
    with started(*attach, *devsafe, *LISTEN, start_new_session=True) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        for key, number in [(b"\x03", signal.SIGINT), (b"\x1c", signal.SIGQUIT)]:
            # Stopped, devsafe cannot send a second signal so soon that the two would merge.
            wrapper.send_signal(signal.SIGSTOP)
            os.waitpid(wrapper.pid, os.WUNTRACED)
            os.write(keyboard, key)
            assert wrapper.stdout.readline() == f"{int(number)}\n"
            assert_passed_on(wrapper, signal.SIGCONT)
            assert_passed_on(wrapper, number)
        assert_nothing_more(wrapper)
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_during_start_up_ends_the_command_and_leaves_nothing(devsafe, tmp_path, number):
    hook, scratch = tmp_path / "hook", tmp_path / "scratch"
    hook.mkdir()
    scratch.mkdir()
    # The signal comes at the worst moment: all is set up, and the command is about to start.
    (hook / "sitecustomize.py").write_text(
        "import os, sys\n"
        f"sys.addaudithook(lambda event, _: event == 'subprocess.Popen' and os.kill(os.getpid(), {int(number)}))"
    )
    env = {"PYTHONPATH": f"{hook}{os.pathsep}{environment()['PYTHONPATH']}", "TMPDIR": str(scratch)}
    with started(*devsafe, "sleep", "100", env=env) as wrapper:
        assert wrapper.wait() == 128 + number
        with pytest.raises(ProcessLookupError):
            os.killpg(wrapper.pid, 0)
    assert os.listdir(scratch) == []


def test_a_signal_while_check_looks_for_a_card_is_kept_for_the_command(tmp_path):
    report = tmp_path / "report.json"
    with started(sys.executable, "-m", "devsafe", "check", "--json", report, "--", "sleep", "100") as wrapper:
        process = psutil.Process(wrapper.pid)
        assert eventually(lambda: any("libtorch" in region.path for region in process.memory_maps()), 60)
        wrapper.send_signal(signal.SIGUSR2)
        assert wrapper.wait() == 128 + signal.SIGUSR2
    assert json.loads(report.read_text())["command_status"] == 128 + signal.SIGUSR2


def test_the_command_has_the_inherited_descriptors_and_none_of_devsafes(devsafe):
    script = "cat <&7; ls /proc/$$/fd"
    with started(*after("exec 7< <(echo through)"), *devsafe, "sh", "-c", script) as wrapper:
        assert wrapper.stdout.read().split() == ["through", "0", "1", "2", "7"]
        assert wrapper.wait() == 0
