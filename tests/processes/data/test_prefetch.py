from helpers import python


def test_the_process_can_exit_in_the_middle_of_a_pass():
    code = (
        "import evalkit, itertools; it = iter(evalkit.prefetch(itertools.count())); print(next(it))"
    )
    done = python("-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")
