"""TensorBoard's own reader gets every point that a run wrote."""

import resource

from distreplay.metrics.events import Events
from tests.support.runs import events


def test_the_points_of_a_time_with_no_room_are_written_later(tmp_path, caplog):
    writer = Events(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(1, 31):
        writer.scalars(step, {"loss": step / 2})
        if step < 20:  # the write that reaches this size is cut short, and later ones fail
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
        try:
            writer.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caplog.text.count("Cannot write TensorBoard events") == 1
    assert [(point.step, point.value) for point in events(tmp_path).Scalars("loss")] == [
        (step, step / 2) for step in range(1, 31)
    ]
