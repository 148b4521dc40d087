"""Damage in a spool or on the wire costs only what it hit, and gives no wrong value."""

import errno
import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from distreplay.client.spool import Spool
from tests.support import spool_fuzz
from tests.support.outside_runs import walk
from tests.support.station import OLD_SPOOL, action_of, flipped, proxy, station

pytestmark = pytest.mark.usefixtures("hurried")


def spooled(run, spool, steps, length):
    """Leave steps in a spool. Returns its files, and the dtype of their records."""
    run.taking = False
    client = run.connect(spool)
    walk(client, 0, steps, length)
    client.close(0)
    return sorted(spool.glob("*.steps")), client._spool.dtype


def test_a_flipped_bit_costs_the_two_steps_of_its_record_and_the_score(tmp_path, caplog):
    with station(tmp_path / "run", "workers.piece_steps=50", run_id="a") as run:
        files, dtype = spooled(run, tmp_path / "spool", 300, 150)
    damaged = flipped(files[0].read_bytes(), 20 * dtype.itemsize + dtype.fields["reward"][1] + 3)
    files[0].write_bytes(damaged)
    with (
        station(tmp_path / "run", "workers.piece_steps=50", run_id="a") as run,
        run.connect(tmp_path / "spool") as client,
    ):
        assert client.flush(20) and client.damaged_steps == 2
    assert run.numbers == [*range(19), *range(21, 300)] and run.returns == [sum(range(150, 300))]
    assert all(np.array_equal(one["obs"][:-1, 0], one["reward"]) for one in run.episodes)
    assert [bool(one["terminated"]) for one in run.episodes[:2]] == [False, False]
    assert f"{files[0]} is damaged, which costs 2 steps (19 to 20)" in caplog.text
    assert (tmp_path / "spool/damaged" / files[0].name).read_bytes() == damaged


@pytest.mark.parametrize("overrides", ["workers.piece_steps=200", "agent.name=sac agent.self_imitation={}"])
def test_a_blank_sector_costs_the_records_in_it(tmp_path, overrides):
    with station(tmp_path / "run", overrides, run_id="a") as run:
        (file,), dtype = spooled(run, tmp_path / "spool", 150, 150)
    data = file.read_bytes()
    file.write_bytes(data[:512] + bytes(512) + data[1024:])
    with station(tmp_path / "run", overrides, run_id="a") as run:
        run.connect(tmp_path / "spool").close()
    assert run.numbers == [*range(512 // dtype.itemsize - 1), *range(1023 // dtype.itemsize + 1, 150)]
    assert run.returns == [] and [bool(one["terminated"]) for one in run.episodes] == [False, True]


def test_a_blank_record_in_a_spool_without_checks_costs_only_itself(tmp_path):
    spool = shutil.copytree(OLD_SPOOL, tmp_path / "spool")
    file = min(spool.glob("*.steps"))
    data = file.read_bytes()
    file.write_bytes(data[:82] + bytes(41) + data[123:])
    with station(tmp_path / "run", began_without_id=True) as run:
        run.connect(spool).close()
    assert run.numbers == [14, *range(17, 35)] and len(run.returns) == 2


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_a_read_that_fails_is_tried_again_and_is_no_damage(tmp_path, monkeypatch, code):
    with station(tmp_path / "run", run_id="a", updates=9, action=1) as run:
        spooled(run, tmp_path / "spool", 14, 7)
    failures = {"run.json": 2, "policy.onnx": 2, ".steps": 9}  # the last outlasts the tries of one read
    really_open = Path.open

    def failing(path, mode="r", *args, **options):
        for ending, left in failures.items():
            if left and mode == "rb" and path.name.endswith(ending):
                failures[ending] -= 1
                raise OSError(code, "It failed")
        return really_open(path, mode, *args, **options)

    monkeypatch.setattr("distreplay.core.files.RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(Path, "open", failing)
    with station(tmp_path / "run", run_id="a") as run, run.connect(tmp_path / "spool") as client:
        assert client.flush(20) and action_of(client) == 1
    assert run.numbers == list(range(14)) and len(run.returns) == 2
    assert not any(failures.values()) and not (tmp_path / "spool/damaged").exists()


def test_bits_that_flip_on_the_wire_give_no_wrong_value(tmp_path):
    rng = np.random.default_rng(0)
    flips = itertools.count()

    def flip(body):
        if not body or rng.random() < 0.6:
            return body
        next(flips)
        at = len(body) - 2 if body.startswith(b'{"stored"') else int(rng.integers(len(body)))
        return body[:at] + bytes([body[at] ^ 8]) + body[at + 1 :]

    with (
        station(tmp_path / "run", action=1) as run,
        proxy(run.port, flip, flip) as (port, _),
        run.connect(tmp_path / "spool", f"http://127.0.0.1:{port}") as client,
    ):
        for first in range(0, 70, 7):
            assert set(walk(client, first, 7).values()) == {1}
            assert client.flush(60)
    assert run.numbers == list(range(70)) and next(flips) > 5
    for one in run.episodes:
        assert np.array_equal(one["obs"][:-1, 0], one["reward"]) and one["return"] == one["reward"].sum()


def test_a_client_that_dies_as_it_begins_a_piece_loses_no_step(tmp_path):
    run = replace(spool_fuzz.random_run(np.random.default_rng(0)), piece_steps=3, history=1, lookahead=2)
    spool = Spool(tmp_path, 10**6)
    spool.use_for(run)
    spool_fuzz.play(spool, [6])
    spool.close()
    newest = max(tmp_path.glob("*.steps"))
    newest.write_bytes(newest.read_bytes()[: 3 * spool.dtype.itemsize + 5])
    spool = Spool(tmp_path, 10**6)
    spool.use_for(run)
    assert [(stretch.first, stretch.steps) for stretch, _ in spool_fuzz.drain(spool)] == [(0, 5)]


def test_random_damage_gives_the_right_values_or_a_refusal(tmp_path):
    outcomes = {spool_fuzz.run_case(seed, tmp_path / str(seed)) for seed in [*range(24), 308]}
    assert {"whole", "steps set aside"} <= outcomes
