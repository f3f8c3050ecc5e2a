"""Runs the examples in docstrings. As a program, it runs those of the public names that it is given."""

import contextlib
import doctest
import pkgutil
import sys
import tempfile


def run_example(docstring, name="example", **names):
    """In an empty folder, with only `names` defined."""
    test = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__", **names}, name, None, 0)
    output = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=output.append)
    assert not failed, "".join(output)
    assert tried, f"{name} has no example"


def main(names):
    failures = []
    for name in names:
        try:
            run_example(pkgutil.resolve_name(name).__doc__, name)
        except AssertionError as error:
            failures.append(str(error))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
