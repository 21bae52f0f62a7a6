"""One process of the test under mpiexec."""

import json
from pathlib import Path

import numpy as np

from gradcheck import Trainer, check_partition
from gradcheck.training import MpiGroup


class Scaled(MpiGroup):
    factor = 1

    def reduce(self, parts, owner):
        return super().reduce({rank: part * self.factor for rank, part in parts.items()}, owner)


feeds = dict(np.load("batch.npz"))
trainer, group, report = Trainer("model.onnx"), Scaled(), {"verdicts": {}}
try:  # One rank's mistake must not leave the others waiting.
    trainer.step({} if trainer.rank == 1 else feeds)
except (ValueError, RuntimeError) as error:
    report["error"] = str(error)
report["losses"] = [
    trainer.step({name: feed[:count] for name, feed in feeds.items()}) for count in (7, 2, 5, 7)
]
trainer.save("saved.onnx")
factors = {"sums": 1, "averages": 1 / group.size, "drops": group.rank != 1, "doubles": 1 + (group.rank == 0)}
for name, group.factor in factors.items():
    report["verdicts"][name] = check_partition("model.onnx", feeds, ranks=group, raise_exception=False).status
Path(f"{trainer.rank}.json").write_text(json.dumps(report))
