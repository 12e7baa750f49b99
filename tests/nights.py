"""Stores a history whose every night has a given speed."""

import json
import shutil

from tests.helpers import planted


def nights(folder, template, stretches, change=lambda night, info: None):
    """Night N is tagged with the commit cN. `change` may edit each night's run.json."""
    made = {}
    for night, stretch in enumerate(stretches):
        own = folder / f"night-{night}"
        if stretch in made:
            shutil.copytree(made[stretch], own)
        else:
            made[stretch] = planted(own, template, {1: [stretch]})
    for night in range(len(stretches)):
        path = folder / f"night-{night}/runs/1-r0/run.json"
        info = json.loads(path.read_text())
        info["started_at"], info["config"]["tags"] = 86_400.0 * (night + 1), {"commit": f"c{night}"}
        change(night, info)
        path.write_text(json.dumps(info))
    return folder
