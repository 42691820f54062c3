"""Store what this checkout writes, for later releases to open: ``python -m tests.released.store FOLDER``.

A folder that has been committed is never written again.
"""

import json
import sys
from pathlib import Path

import torch

import qatkit
from tests.released import models, surface


def store(folder):
    folder.mkdir()
    prepared = {name: (lambda name=name: models.prepared(name), row[1]) for name, row in models.PREPARED.items()}
    for name, (build, make) in (prepared | models.OTHERS).items():
        torch.manual_seed(0)
        model, x = build(), make()
        with torch.no_grad():
            torch.save({"input": x, "output": model(x), "state_dict": model.state_dict()}, folder / f"{name}.state.pt")
        torch.save(model, folder / f"{name}.pickle.pt")
        if name in prepared:
            qatkit.save(model, folder / f"{name}.safetensors")
    switched = models.prepared("fp8")
    first, second, *_ = qatkit.quantizers(switched).values()
    first.enabled, second.frozen = False, True
    qatkit.save(switched, folder / "switches.safetensors")
    torch.save(models.PREPARED["residual"][2], folder / "recipe.pickle.pt")
    (folder / "surface.json").write_text(json.dumps(surface.describe(), indent=1) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
