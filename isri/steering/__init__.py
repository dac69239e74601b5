"""Steering without a donor. Each method returns a `Steering`, which `model.steered` applies."""

from isri.steering.autoencoders import Autoencoder, load_sae
from isri.steering.components import repe
from isri.steering.contrastive import ablating, ablation, caa
from isri.steering.features import clamp, decompose, rank_features
from isri.steering.forecasting import predict
from isri.steering.gating import fairsteer
from isri.steering.geometry import geometry_of
from isri.steering.inputs import load_task
from isri.steering.interventions import Steering, vector
from isri.steering.policy import dso
from isri.steering.reading import read
from isri.steering.sae_training import train_sae
from isri.steering.scoreboards import scoreboard
from isri.steering.sweeping import sweep
from isri.steering.tasks import Task
from isri.steering.unpaired import corpora, sweep_corpora

__all__ = [
    "Autoencoder", "Steering", "Task", "ablating", "ablation", "caa", "clamp", "corpora", "decompose", "dso",
    "fairsteer", "geometry_of", "load_sae", "load_task", "predict", "rank_features", "read", "repe", "scoreboard",
    "sweep", "sweep_corpora", "train_sae", "vector",
]  # fmt: skip
