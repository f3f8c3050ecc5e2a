"""The messages in tests/messages/wording.txt that need a GPU, the sanitizer's findings among them."""

from tests.processes import run_script


def test_the_wording(tmp_path):
    source = """
        from tests.messages import table

        for case, said in table.changes(needs_gpus=True):
            print(f"{case.prompt}{case.message}It now says:\\n{said}{table.__doc__}")
    """
    changes = run_script(tmp_path, source, sim="").stdout
    assert not changes, changes
