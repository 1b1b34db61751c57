import threading

import torch

from graphtrack.compat.graph_hooks import graph_hooks


def test_each_event_reaches_its_hook():
    heard = []

    def hook(name):
        return lambda original, *args, **kwargs: (heard.append(name), original(*args, **kwargs))[1]

    expected = ["thread", "resize"]
    names = "begin", "end", "leave", "replay", "reset", "resize", "thread"
    hooks = graph_hooks(**{name: hook(name) for name in names})
    hooks.acquire()
    try:
        thread = threading.Thread(target=torch.ones(1).untyped_storage().resize_, args=(0,))
        thread.start()
        thread.join()
        if torch.cuda.is_available():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                torch.ones(1, device="cuda")
            graph.replay()
            graph.reset()
            expected += ["begin", "leave", "end", "replay", "reset"]
    finally:
        hooks.release()
    assert list(dict.fromkeys(heard)) == expected
