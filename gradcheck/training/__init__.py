"""Training graphs: building them, running them, and partitioning their gradients."""

from gradcheck.training.batches import Arrays, Batches
from gradcheck.training.checkpoints import EPOCHS_KEY, resumable, set_learning_rate
from gradcheck.training.coupling import CouplingError
from gradcheck.training.feeds import FeedValidator
from gradcheck.training.groups import Group, LocalGroup, MpiGroup, open_group
from gradcheck.training.model import training_model
from gradcheck.training.modes import stop_dropout
from gradcheck.training.origins import module_paths
from gradcheck.training.ranks import Partitioned
from gradcheck.training.stages import Stage, stages_of
from gradcheck.training.tables import constant_tables
from gradcheck.training.trainer import Trainer, initialize, load_training_model, variables_of

__all__ = [
    "EPOCHS_KEY",
    "Arrays",
    "Batches",
    "CouplingError",
    "FeedValidator",
    "Group",
    "LocalGroup",
    "MpiGroup",
    "Partitioned",
    "Stage",
    "Trainer",
    "constant_tables",
    "initialize",
    "load_training_model",
    "module_paths",
    "open_group",
    "resumable",
    "set_learning_rate",
    "stages_of",
    "stop_dropout",
    "training_model",
    "variables_of",
]
