"""Runs the user's command as if devsafe were not in between: it gets devsafe's descriptors and signals."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def _numbers(*names: str) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


_UNCATCHABLE = _numbers("SIGKILL", "SIGSTOP")
_OWN_FAULTS = _numbers("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS", "SIGPIPE", "SIGXFSZ")
_OWN_JOB_CONTROL = _numbers("SIGCHLD", "SIGTTIN", "SIGTTOU")
_ALL: set[int] = set(signal.valid_signals())
_PASSED_ON = _ALL - _UNCATCHABLE - _OWN_FAULTS - _OWN_JOB_CONTROL
# A terminal sends these to the command too, and a second Ctrl-C would cut its clean-up short.
_FROM_A_TERMINAL = _numbers("SIGINT", "SIGQUIT", "SIGTSTP", "SIGWINCH", "SIGBREAK")
_SENT_BY_THE_KERNEL = 0x80  # Linux's SI_KERNEL
_POLL_SECONDS = 0.05


class Signals:
    """The signals that are held for the command.

    caught: those that a handler has noted, and that are not passed on yet.
    mask: those that were blocked when devsafe started, which is what the command inherits.
    """

    def __init__(self) -> None:
        self.caught: list[int] = []
        self.mask: set[int] = set()
        if sys.platform == "linux":
            self.mask = set(signal.pthread_sigmask(signal.SIG_BLOCK, []))

    def note(self, number: int, frame: object) -> None:
        self.caught.append(number)

    def block(self) -> None:
        """Linux says who sent a signal, but only for one that is blocked and then waited for."""
        if sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})

    def unblock(self) -> None:
        if sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_SETMASK, self.mask)


@contextlib.contextmanager
def holding_signals() -> Iterator[Signals]:
    """No signal ends this process in the block, so none can orphan the command or lose its report.

    Enter it before any thread starts, so that every thread has them blocked.
    """
    signals = Signals()
    before: dict[int, Any] = {}
    for number in _PASSED_ON:
        # An ignored signal, as under nohup, stays so: the command inherits that, but not a handler.
        if signal.getsignal(number) not in (signal.SIG_IGN, None):
            before[number] = signal.signal(number, signals.note)
    for number in _numbers("SIGCHLD"):
        before[number] = signal.signal(number, signal.SIG_DFL)  # ignoring it discards the exit status
    signals.block()
    try:
        yield signals
    finally:
        signals.unblock()
        for number, handler in before.items():
            signal.signal(number, handler)


def execute(command: Sequence[str], env: Mapping[str, str], signals: Signals) -> int:
    """Run `command` and give its exit status as a shell would."""
    signals.unblock()
    try:
        # Python opens its own files as close-on-exec, so only inherited descriptors go through.
        child = subprocess.Popen(command, env=env, close_fds=False)
    except OSError as error:
        print(f"devsafe: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        signals.block()

    # These came during start-up, so the command has missed them even if a terminal sent them.
    while signals.caught:
        _pass_on(child, signals.caught.pop(0), has_it=False)
    while child.poll() is None:
        _await_signal(child, signals)
    if child.returncode < 0:
        return 128 - child.returncode
    return child.returncode


def _await_signal(child: subprocess.Popen[bytes], signals: Signals) -> None:
    if sys.platform == "linux":
        arrived = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if arrived.si_signo != signal.SIGCHLD:
            typed = arrived.si_signo in _FROM_A_TERMINAL and arrived.si_code == _SENT_BY_THE_KERNEL
            _pass_on(child, arrived.si_signo, has_it=typed and os.getpgid(child.pid) == os.getpgrp())
    else:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
        while signals.caught:
            number = signals.caught.pop(0)
            _pass_on(child, number, has_it=number in _FROM_A_TERMINAL and _in_foreground())


def _pass_on(child: subprocess.Popen[bytes], number: int, has_it: bool) -> None:
    if sys.platform == "win32":
        if not has_it:
            child.terminate()  # the only signal that Windows can send to one process
    else:
        if not has_it:
            child.send_signal(number)
        if number == signal.SIGTSTP and signal.getsignal(number) != signal.SIG_IGN:
            _suspend()


def _suspend() -> None:
    """Stop along with the command, because the shell or the scheduler watches this process."""
    if sys.platform != "win32":
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
        signal.raise_signal(signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGTSTP, handler)


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
