import random

import pytest

from graphtrack.liveness.spans import Spans, WriteHistory

SIZE = 40


def spread(pieces, start=0, end=SIZE):
    cells = dict.fromkeys(range(start, end))
    for low, high, value in pieces:
        assert start <= low < high <= end
        cells.update(dict.fromkeys(range(low, high), value))
    return list(cells.values())


def random_range(rng):
    return sorted((rng.randint(0, SIZE), rng.randint(0, SIZE)))


@pytest.mark.parametrize("seed", range(5))
def test_spans_agree_with_a_list_of_cells_and_join_equal_neighbours(seed):
    rng, spans, cells = random.Random(seed), Spans(), [None] * SIZE
    for _ in range(200):
        start, value = rng.randrange(SIZE), rng.choice("abc")
        end = min(SIZE, start + rng.randint(0, 6))
        spans.paint(start, end, value)
        cells[start:end] = [value] * (end - start)
        start, end = random_range(rng)
        assert spread(spans) == cells == list(map(spans.at, range(SIZE)))
        assert spread(spans.split(start, end), start, end) == cells[start:end]
        assert spans.touches(start, end) == any(cells[start:end])
        assert len([*spans]) == sum(
            now not in (None, before) for before, now in zip([None, *cells], cells, strict=False)
        )


@pytest.mark.parametrize("writers", [3, 200])
def test_the_history_gives_each_bytes_last_writer_in_bounded_space(writers):
    rng, history, cells = random.Random(writers), WriteHistory(), [None] * SIZE
    layers = [Spans() for _ in range(writers)]
    for writer, layer in enumerate(layers):
        for start in rng.sample(range(SIZE - 2), 2):
            layer.paint(start, start + rng.randint(1, 2), writer)
    for _ in range(600):
        writer = rng.randrange(writers)
        history.write(writer, layers[writer])
        cells = [old if new is None else new for old, new in zip(cells, spread(layers[writer]), strict=True)]
        start, end = random_range(rng)
        assert spread(history.last_writers(start, end), start, end) == cells[start:end]
        assert len(history.state()) <= 64
