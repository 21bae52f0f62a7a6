"""Training graphs: building them, running them, and partitioning their gradients."""

from gradcheck.training.groups import Group, LocalGroup, MpiGroup
from gradcheck.training.model import training_model
from gradcheck.training.trainer import Trainer

__all__ = ["Group", "LocalGroup", "MpiGroup", "Trainer", "training_model"]
