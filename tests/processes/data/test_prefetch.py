from helpers import python, script


def test_the_process_can_exit_in_the_middle_of_a_pass():
    code = (
        "import evalkit, itertools; it = iter(evalkit.prefetch(itertools.count())); print(next(it))"
    )
    done = python("-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


def test_the_process_can_exit_in_the_middle_of_a_slow_batch(tmp_path):
    source = """
        import threading, evalkit, torch
        loading = threading.Event()
        def batches():
            yield 0
            while True:
                torch.rand(100, 100) @ torch.rand(100, 100)
                loading.set()
        for batch in evalkit.prefetch(batches()):
            loading.wait()
            break
    """
    done = python(script(tmp_path, source))
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
