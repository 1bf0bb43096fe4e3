"""Run by IPython as a chapter's kernel starts. A sampling profiler that logs where each cell's time goes."""


def _start_sampling():
    import collections
    import os
    import sys
    import threading
    import time
    import traceback

    # A sample belongs to the first of these that any of its stack frames matches.
    categories = {"imports": "<frozen importlib", "export": "/onnx", "figures": "/matplotlib/", "pytorch": "/torch/"}
    seconds, shell = collections.defaultdict(float), sys.modules["IPython"].get_ipython()

    def sample_stack():
        while True:
            started = time.perf_counter()
            time.sleep(0.02)
            stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
            files = " ".join(frame.f_code.co_filename for frame, _ in stack)
            category = next((name for name, text in categories.items() if text in files), "other")
            seconds[category] += time.perf_counter() - started

    def write_log(_):
        with open("samples.log", "a") as log:  # noqa: PTH123
            for category in list(seconds):
                print(os.environ["BENCHMARK_COMMAND"], category, seconds.pop(category), sep=",", file=log)

    threading.Thread(target=sample_stack, daemon=True).start()
    shell.events.register("post_run_cell", write_log)


_start_sampling()
