from helpers import ROOT, python


def test_a_short_soak():
    done = python(ROOT / "tests" / "soak.py", 5)
    assert done.returncode == 0 and "right score" in done.stdout, done.stderr
