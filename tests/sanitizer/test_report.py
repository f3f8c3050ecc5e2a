"""Report text, merging and silencing."""

import json
import os

import pytest

from devsafe.sanitizer import Finding, Report, Site
from devsafe.sanitizer.report._journal import VARIABLE, Journal, new_journal
from devsafe.sanitizer.report._settings import Settings
from devsafe.sanitizer.report._silence import is_silenced, patterns


def finding(line=7, code="total = host.sum()", message="host memory was read too early"):
    sites = (
        Site("read", "/project/rl/train.py", line, code),
        Site("copy started", "/project/rl/io.py", 3, 'td.to("cpu")', "tensordict/base.py:90"),
    )
    return Finding("unwaited-read", message, "wait first.", sites)


def test_the_text_gives_each_site_and_the_fix():
    assert str(Report([finding()], [finding(8)], processes=3)) == (
        "unwaited-read: host memory was read too early\n"
        "  read: /project/rl/train.py:7\n"
        "      total = host.sum()\n"
        "  copy started: /project/rl/io.py:3\n"
        '      td.to("cpu")\n'
        "      inside tensordict/base.py:90\n"
        "  Fix: wait first.\n"
        "\n"
        "devsafe sanitizer: 1 finding in 3 processes (1 silenced)"
    )
    assert str(Report()) == "devsafe sanitizer: no findings"


def test_json_has_a_version_and_every_site():
    data = json.loads(json.dumps(Report([finding()]).to_dict()))
    assert data["format"] == 1
    assert [site["line"] for site in data["findings"][0]["sites"]] == [7, 3]


def test_repeats_merge_by_their_lines_and_are_taken_once():
    with new_journal({}, Settings()) as journal:
        for entry in (finding(), finding(message="another shape"), finding(line=9)):
            journal.add(entry)
        Journal(journal.folder).add(finding())
        merged = journal.take().findings
        assert [(entry.sites[0].line, entry.count, entry.processes) for entry in merged] == [
            (7, 3, 2),
            (9, 1, 1),
        ]
        assert "(3 times in 2 processes)" in str(merged[0])
        journal.add(finding(line=9))
        assert [(entry.sites[0].line, entry.count) for entry in journal.take().findings] == [(9, 1)]


def test_a_process_that_outlives_the_check_is_left_alone():
    env = {}
    with new_journal(env, Settings()) as journal:
        assert journal.add(finding())
    assert not journal.add(finding())
    assert VARIABLE not in env
    assert not os.path.exists(journal.folder)


@pytest.mark.parametrize(
    ("pattern", "silenced"),
    [
        ("unwaited-read", True),
        ("stream-race", False),
        ("unwaited-read:train.py", True),
        ("unwaited-read:./rl/train.py:7", True),
        ("unwaited-read:/project/rl/io.py:3", True),
        ("unwaited-read:train.py:70", False),
        ("unwaited-read:rain.py", False),
        ("*:tensordict/*", True),
        ("*:torchrl/*", False),
    ],
)
def test_patterns(pattern, silenced):
    assert is_silenced(finding(), patterns(pattern)) == silenced


@pytest.mark.parametrize(
    ("comment", "silenced"),
    [
        ("ignore[unwaited-read]", True),
        ("ignore[early-free, unwaited-read]", True),
        ("ignore[early-free]", False),
    ],
)
def test_comments(comment, silenced):
    assert is_silenced(finding(code=f"host.sum()  # devsafe: {comment}"), []) == silenced


def test_the_environment_adds_patterns(monkeypatch):
    monkeypatch.setenv("DEVSAFE_IGNORE", "wrong-card, *:vendor/*")
    assert patterns(["early-free"]) == ["early-free", "wrong-card", "*:vendor/*"]


def test_a_misspelt_rule_is_an_error_that_lists_the_rules():
    with pytest.raises(ValueError, match=r"'unwaited_read'.*unwaited-read, early-overwrite"):
        patterns("unwaited_read")
