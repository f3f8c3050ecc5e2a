"""NumPy views of pinned memory. The cases need a GPU and NumPy, so they run in a simulated process."""

from tests.processes import ROOT, run


def test_views_are_judged_when_they_are_used():
    run("-m", "pytest", "-q", "--devsafe-sim=cuda:1", "tests/sanitizer/numpy_views.py", cwd=ROOT)
