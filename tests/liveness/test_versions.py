import json

import graphtrack
from graphtrack.liveness.records import Hazard


def test_a_version_1_dump_that_gains_a_stale_hazard_becomes_version_2_and_loses_nothing(version1, tmp_path):
    run, path = graphtrack.load(version1), tmp_path / "run.json"
    run.recording.hazards.append(Hazard("stale", "`scale` has changed"))
    run.save(path)
    old = json.loads(version1.read_text())
    hazards = [*old["hazards"], {"kind": "stale", "message": "`scale` has changed"}]
    assert json.loads(path.read_text()) == old | {"version": 2, "hazards": hazards}
    assert graphtrack.load(path).recording == run.recording
